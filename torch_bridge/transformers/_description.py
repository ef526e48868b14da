"""Which keys each query sees, in a form that skips tiles and takes no quadratic memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._masks import symbols
from torch_bridge._masks.recorded import Recorded


class Description(NamedTuple):
    """A key is visible if every part that is present allows it. Lengths and offsets are int32."""

    causal: bool = False
    left: Tensor | None = None  # the window's sides
    right: Tensor | None = None
    q_offset: Tensor | None = None  # without it, the last query lines up with the last key
    kv_starts: Tensor | None = None  # with `kv_lens`, each row's keys from its first live one to its last
    kv_lens: Tensor | None = None
    pairs: Tensor | None = None  # booleans that broadcast to [batch, heads, queries, keys]
    offsets: Tensor | None = None  # of the documents among all rows' tokens. It comes with none of the last four
    rule: Recorded | None = None  # a function of (b, h, i, j)

    @property
    def hides_pairs(self) -> bool:
        return self.pairs is not None or self.rule is not None

    def options(self) -> dict[str, Any]:
        """Returns those of `attention`, which has none for the offsets."""
        named = {"q_offset": self.q_offset, "kv_starts": self.kv_starts, "kv_lens": self.kv_lens, "mask": self._mask()}
        options: dict[str, Any] = {name: x for name, x in named.items() if x is not None}
        if self.left is not None or self.right is not None:
            options["window"] = self.left, self.right
        return options | {"causal": self.causal}

    def live_keys(self, keys: int) -> Tensor | None:
        """Returns [batch, keys] flags for those that are not padding, or None if none is known to be."""
        if self.pairs is not None and self.pairs.shape[2] == 1:
            return self.pairs[:, 0, 0]
        if self.pairs is not None and self.pairs.shape[2:] == (keys, keys):
            return self.pairs[:, 0].diagonal(dim1=1, dim2=2)  # a live token sees itself
        if self.kv_starts is None or self.kv_lens is None:
            return None
        key = torch.arange(keys, device=self.kv_lens.device)
        return (key >= self.kv_starts[:, None]) & (key < self.kv_lens[:, None])

    def visible(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Returns booleans of that shape, [batch, heads, queries, keys]."""
        batch, _, queries, keys = shape
        key = torch.arange(keys, device=device)
        position = torch.arange(queries, device=device)[:, None]
        position = position + (keys - queries if self.q_offset is None else self.q_offset)
        visible = key <= position if self.causal else torch.ones((), dtype=torch.bool, device=device)
        if self.left is not None:
            visible = visible & (key >= position - self.left)
        if self.right is not None:
            visible = visible & (key <= position + self.right)
        if self.kv_lens is not None and (live := self.live_keys(keys)) is not None:
            visible = visible & live[:, None, None]
        if self.pairs is not None:
            visible = visible & self.pairs
        if self.offsets is not None:
            ids = numbers(self.offsets, batch, keys)[:, None]
            visible = visible & (ids[..., None] == ids[:, :, None])
        if self.rule is not None:
            request = torch.arange(batch, device=device)[:, None, None, None]
            visible = visible & self.rule.on_tensors(
                request, request * 0, torch.arange(queries, device=device)[:, None], key
            )
        return visible.expand(shape)

    def _mask(self) -> Any:
        rule = self.rule
        pairs = self.pairs
        if rule is None or pairs is None:
            return pairs if rule is None else rule

        def both(*indices: Any) -> Any:
            place = tuple(index if size > 1 else 0 for index, size in zip(indices, pairs.shape, strict=True))
            return symbols.call(rule, *indices) & pairs[place]

        return both


def numbers(offsets: Tensor, batch: int, length: int) -> Tensor:
    """Returns each token's document. Offsets that are padded at their end with negative ones or zeros work too."""
    tokens = torch.arange(batch * length, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.cummax(0).values, tokens, right=True, out_int32=True).view(batch, length)
