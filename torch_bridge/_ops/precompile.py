"""Compiles ahead of time what an example's calls will need at other sizes."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from jattn._backends import dispatch
from jattn._inputs import arguments as read
from pallas_kernels.core.views import View
from torch_bridge._ops.any_size import AnySize, axis_names
from torch_bridge._ops.plan import Plan
from torch_bridge._ops.runner import Kind
from torch_bridge._routes.programs import Programs, Served
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors import settings

_AXES = {"max_tokens": "queries", "max_requests": "batch", "max_keys": "keys", "max_table_width": "entries"}
_ALL_UP_TO = 10  # sizes that are tried. Later ones grow by a ratio
_RATIO = 1.25
_CHUNK = 64


class _Recording:
    def __init__(self) -> None:
        self.calls: list[tuple[Kind, list[Tensor]]] = []

    def add(self, kind: Kind, tensors: list[Tensor]) -> None:
        self.calls.append((kind, [x.detach() for x in tensors]))


def precompile(
    function: Callable[..., Any],
    /,
    *arguments: Any,
    max_tokens: int | None = None,
    max_requests: int | None = None,
    max_keys: int | None = None,
    max_table_width: int | None = None,
    progress: bool = True,
    **keywords: Any,
) -> int:
    """Calls a function once, and then compiles the ops that it used for all sizes up to some limits.

    A later call stalls no more if it has the example's options, types and layouts. An axis with no limit keeps the
    example's size, and so do the queries of a right-padded decode.

    Args:
        function: An op, a drop-in, or anything that calls them, such as a model's step or one with a backward pass.
        *arguments: Its arguments. The call is a real one, so it updates caches and pools.
        max_tokens: The most query tokens in a call, over all its requests.
        max_requests: The most requests.
        max_keys: The most keys of a call without pages: all of them if packed, and else a request's. By default
            `max_tokens`, and if the example has as many keys as queries, so have all calls.
        max_table_width: The most columns of a page table.
        progress: Whether to show a progress bar.
        **keywords: The function's keywords.

    Returns:
        The number of programs that serve those sizes, whether they were compiled or found. On a CPU it is 0.
    """
    if not callable(function):
        raise TypeError(f"precompile takes the op itself, and then its arguments, got {type(function).__name__}")
    given = zip(_AXES, (max_tokens, max_requests, max_keys, max_table_width), strict=True)
    limits = {_AXES[name]: read.size(name, limit) for name, limit in given if limit is not None}
    if not limits:
        raise ValueError(f"precompile needs at least one of {', '.join(_AXES)}")
    recording = _Recording()
    with settings.recording(recording):
        function(*arguments, **keywords)
    if not recording.calls:
        raise ValueError("precompile's function called no op of torch_bridge")
    layouts = [layout for kind, tensors in recording.calls for layout in _layouts(kind, tensors, limits)]

    needed: dict[Programs, list[Served]] = {}
    with tqdm(layouts, desc="jattn: tracing", unit="layout", disable=not (progress and layouts)) as bar:
        for layout in bar:
            programs = layout.general.programs
            own = needed.setdefault(programs, [])
            for sizes in layout.sizes():
                if not any(served.fits(*sizes) for served in reversed(own)):
                    own.append(layout.cover(sizes))  # the earlier ones are being compiled meanwhile
                    bar.set_postfix(programs=sum(map(len, needed.values())))
    pairs = [(programs, served) for programs, own in needed.items() for served in own]
    with tqdm(pairs, desc="jattn: compiling", unit="program", disable=not (progress and pairs)) as bar:
        loaded = [programs.load(served) for programs, served in bar]
    if None in loaded or any(kind.is_on_gpu and not kind.is_direct for kind, _ in recording.calls):
        cause = "precompile has left out calls that go through DLPack, which compile for each bucket of sizes"
        dispatch.warn_of_fallback(cause, "only calls that are launched directly")
    return len(loaded) - loaded.count(None)


class _Layout(NamedTuple):
    """One way in which a call's tensors may lie, and the limits of its axes."""

    general: AnySize
    example: tuple[int, ...]  # of the symbols
    limits: dict[str, int]  # none for the keys means that they are as many as the queries
    is_dense: bool  # whether the queries are right-padded, so that their size is that of one request

    def cover(self, sizes: tuple[int, ...]) -> Served:
        try:
            return self.general.programs.cover(sizes)
        except ValueError as error:
            error.add_note("precompile's limits reach sizes that the example's other arguments do not fit")
            raise

    def sizes(self) -> Iterator[tuple[int, ...]]:
        """Yields a grid of the symbols' values. Programs change at a few thresholds, which lie far apart on it."""
        pattern = self.general.pattern
        least = dict(zip(pattern.names, pattern.least, strict=True))
        axes = [axis for axis in self.limits if axis in least]
        steps = {axis: _steps(least[axis], self.limits[axis]) for axis in axes}
        if self.is_dense and "queries" in steps:  # a scan has a program of its own for whole chunks
            steps["queries"] += [size - size % _CHUNK for size in steps["queries"] if size >= _CHUNK]
        for point in itertools.product(*steps.values()):
            chosen = _with_keys(dict(zip(axes, point, strict=True)), self.limits)
            requests = chosen.get("batch", 1)
            tokens = chosen.get("queries", 1 if self.is_dense else requests)
            if requests * tokens <= self.limits.get("queries", math.inf) if self.is_dense else requests <= tokens:
                yield tuple(chosen.get(name or "", x) for name, x in zip(pattern.names, self.example, strict=True))


def _layouts(kind: Kind, tensors: list[Tensor], limits: dict[str, int]) -> Iterator[_Layout]:
    """A size of 1 is compiled in, so each axis that has a limit is tried with that and with more."""
    if not kind.is_direct:
        return
    slots, into = kind.named(tensors)
    plan = Plan(kind.runner.pass_, slots)
    names = axis_names(plan, slots)
    is_dense = any({"batch", "queries"} <= set(own) for own in names.values())
    sizes = {name: size for slot, x in slots.tensors.items() for name, size in zip(names[slot], x.shape, strict=True)}
    is_decode = is_dense and sizes["queries"] == 1
    if "queries" in limits and (is_decode or sizes.get("keys") != sizes.get("queries")):
        limits = {"keys": limits["queries"]} | limits
    limits = {axis: limit for axis, limit in limits.items() if axis in sizes and not (axis == "queries" and is_decode)}
    for choice in itertools.product(*(range(min(limit, 2), 0, -1) for limit in limits.values())):
        chosen = _with_keys(dict(zip(limits, choice, strict=True)), limits)
        if is_dense or chosen.get("batch", 1) <= chosen.get("queries", 2):
            resized = {slot: _resized(plan, slot, x, names[slot], chosen) for slot, x in slots.tensors.items()}
            own = Slots(resized, slots.statics)
            types = plan.pass_.types(own)
            buffers = {name: x.new_empty(types[name][0]) for name, x in into.items()}
            yield _Layout(*kind.runner.kind(own, buffers).generalise(own, buffers), limits, is_dense)


def _with_keys(sizes: dict[str, int], limits: dict[str, int]) -> dict[str, int]:
    return sizes if "keys" in limits or "queries" not in sizes else sizes | {"keys": sizes["queries"]}


def _resized(plan: Plan, slot: str, tensor: Tensor, names: list[str | None], sizes: dict[str, int]) -> Tensor:
    """Returns a tensor that lies as this one would with those sizes. Its values mean nothing."""
    extra = getattr(plan.pass_.role(slot), "extra", 0)
    shape = [sizes[name] + extra if name in sizes else size for name, size in zip(names, tensor.shape, strict=True)]
    if not sizes.keys() & names:
        return tensor
    if tensor.is_contiguous():
        return tensor.new_empty(shape)
    for name, size, own in zip(names, shape, tensor.shape, strict=True):
        if own < size:
            raise ValueError(f"precompile cannot tell how {slot} lies from a view with 1 entry for its {name}: use 2")
    view = plan.enter(slot, tensor, in_pieces=not names[-1]).operand.view
    if view is None:
        return tensor[tuple(map(slice, shape))]
    base = list(view.base)
    for axis, size, own in zip(view.axes, shape, tensor.shape, strict=True):
        if axis is not None and base[axis] == own:  # where the example fills its base, so will other calls
            base[axis] = size
    view = View(tuple(shape), view.axes, tuple(base), view.starts)
    strides = [0 if axis is None else view.strides[axis] for axis in view.axes]
    return tensor.new_empty(base).as_strided(shape, strides, view.shift)


def _steps(least: int, limit: int) -> list[int]:
    sizes = [least]
    while sizes[-1] < limit:
        sizes.append(min(limit, sizes[-1] + 1 if sizes[-1] < _ALL_UP_TO else int(sizes[-1] * _RATIO)))
    return sizes
