"""Runs an op with states on rows that each hold several documents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def offsets_at(starts: Tensor) -> Tensor:
    """Turns [batch, length] flags into offsets, and waits for the device. Each row starts a document."""
    first = torch.arange(starts.shape[1], device=starts.device) == 0
    return torch.cat([(starts | first).flatten(), first[:1]]).nonzero().view(-1).int()


def starts_in(numbers: Tensor) -> Tensor:
    """Flags the tokens of [batch, length] whose document has another number than the token before."""
    return numbers.diff(prepend=numbers[:, :1]) != 0


class PackedRows(NamedTuple):
    """The offsets count all rows' tokens, and reach the last. A row's state goes into its first document."""

    offsets: Tensor
    batch: int
    length: int

    def call(
        self, op: Callable[..., tuple[Tensor, Tensor]], by_token: dict[str, Tensor], initial: Tensor | None, **rest: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, and the state after each row's last document. `by_token` has [batch, length, ...]."""
        rows = {name: x.flatten(0, 1) for name, x in by_token.items()}
        offsets = self.offsets.to(next(iter(rows.values())).device)
        if initial is not None:
            zeros = initial.new_zeros(len(offsets) - 1, *initial.shape[1:])
            initial = zeros.index_copy(0, self._holders(offsets, 0), initial)
        out, states = op(**rows, cu_seqlens=offsets, initial_state=initial, **rest)
        return out.unflatten(0, (self.batch, self.length)), states[self._holders(offsets, self.length - 1)]

    def after(self, tokens: int) -> "PackedRows":
        """Returns these documents for rows with so many more tokens in front, which belong to the first."""
        rows_begun = (self.offsets + self.length - 1) // self.length
        return PackedRows(self.offsets + tokens * rows_begun, self.batch, self.length + tokens) if tokens else self

    def _holders(self, offsets: Tensor, token: int) -> Tensor:
        """Returns the document that holds that token of each row."""
        places = torch.arange(self.batch, dtype=offsets.dtype, device=offsets.device) * self.length + token
        return torch.searchsorted(offsets, places, right=True) - 1


def on_rows(
    op: Callable[..., tuple[Tensor, Tensor]],
    rows: PackedRows | None,
    by_token: dict[str, Tensor],
    initial: Tensor | None,
    **rest: Any,
) -> tuple[Tensor, Tensor]:
    """`PackedRows.call`, or without `rows` the plain call."""
    return op(**by_token, initial_state=initial, **rest) if rows is None else rows.call(op, by_token, initial, **rest)
