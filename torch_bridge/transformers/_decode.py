"""Serves the steps of eager generation, which waits for the host in every layer.

The layers of a step make the same call on tensors that lie alike. A launch needs only their addresses, so after the
first layer nothing is transposed and no size is read.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_bridge._ops import shortcut
from torch_bridge._ops.any_size import Launch
from torch_bridge._ops.functions import CALLERS, FUNCTIONS
from torch_bridge._ops.runner import Kind
from torch_bridge._tensors import private
from torch_bridge._tensors.operands import GPU_ALIGNMENT
from torch_bridge.transformers._lazy_mask import LazyMask

_SHORTCUTS = shortcut.Shortcuts()


class _Layer(NamedTuple):
    are_alike: Callable[..., bool]  # whether another's tensors have its shapes and strides
    launch: Launch


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor | None:
    """Takes [batch, heads, length, dim]. Returns None unless there is one query, and the mask says all about it."""
    if not isinstance(mask, LazyMask):
        return None
    state = mask.state
    batch, _, queries, _ = query.shape
    if queries != 1 or state.built is not None or mask.shape != (batch, 1, 1, key.shape[2]):
        return None
    if "options" not in state.remembered:
        state.remembered["options"] = state.description.options()  # one query has no other document to hide
    keywords = {"scale": scale, **state.remembered["options"]}
    arguments = query, key, value
    form_key = len(arguments), *keywords
    for repeat in _SHORTCUTS.repeats.get(form_key, ()):
        if (out := repeat(arguments, keywords, None)) is not None:
            return out
    if not query.dtype == key.dtype == value.dtype:
        return None
    transposed = _transposed(arguments)
    out = FUNCTIONS["attention"](*transposed, **keywords)
    # A mask of pairs is read in another way where it is expanded, which only the op's own shortcut looks for.
    may_repeat = not (out.requires_grad or "mask" in keywords or private.takes_no_plain_calls())
    if may_repeat and (kind := CALLERS["attention"].kind(tuple(transposed), keywords)) is not None:
        _SHORTCUTS.add(form_key, shortcut.Form(arguments, keywords, None).repeat(_layers(kind), any_size=True))
    return out


def _layers(kind: Kind) -> Callable[[list[Tensor]], Tensor]:
    """Returns the call as a function of its tensors, of which the first three have their heads first."""
    last: _Layer | None = None

    def run(tensors: list[Tensor]) -> Tensor:
        nonlocal last
        layer = last  # another thread may replace it
        if layer is not None and layer.are_alike(*tensors) and _are_aligned(tensors):
            return layer.launch(tensors)[0]
        transposed = _transposed(tensors)
        out = kind.run(transposed)["out"]
        # For any other tensor, its place in its storage would count too.
        are_whole = all(map(Tensor.is_contiguous, tensors)) and _are_aligned(tensors)
        if are_whole and (launch := kind.launch_of(transposed)) is not None:
            last = _Layer(private.guard(tensors), launch)
        return out

    return run


def _are_aligned(tensors: list[Tensor]) -> bool:
    return not functools.reduce(operator.or_, map(Tensor.data_ptr, tensors)) % GPU_ALIGNMENT


def _transposed(tensors: Sequence[Tensor]) -> list[Tensor]:
    query, key, value, *others = tensors
    return [query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), *others]
