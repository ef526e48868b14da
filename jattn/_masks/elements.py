"""Rewrites a scalar that JAX takes out of arrays as steps on scalars, which are all that a kernel has.

So `table[h][i - j]` becomes one lookup, and `abs(place[i] - place[j]).max()` a few lookups and scalar operations.
"""

import contextlib
import functools
import itertools
import math

from jax import lax

from jattn._masks.steps import INT32, Steps
from pallas_kernels.problems import scalar_ops
from pallas_kernels.problems.formulas import Step

type Index = tuple[int, ...]
"""For each axis, the number of an int32 value that is in range."""

_REDUCTIONS = {
    "reduce_and": lax.and_p,
    "reduce_or": lax.or_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_sum": lax.add_p,
}
_MOST_REDUCED = 16  # elements, each of which becomes steps of its own


class _NotScalar(Exception):
    pass


def add_on_scalars(steps: Steps, step: Step) -> int:
    """Adds a step, or its equal on scalars if it has a scalar result and there is one."""
    if step.dtype is not None and not step.shape and any(steps[number].shape for number in step.operands):
        try:
            return _expand(steps, step, ())
        except _NotScalar:
            pass
    return steps.add(step)


def _element(steps: Steps, value: int, index: Index) -> int:
    step = steps[value]
    if not step.shape:
        return value
    if any(isinstance(name, str) for name in steps.inputs_of[value]):
        return _expand(steps, step, index)
    # It is the same array for all pairs. One fixed element needs no slice of it, which XLA would have to make.
    if step.name in ("slice", "squeeze") and all(_known(steps, i) is not None for i in index):
        with contextlib.suppress(_NotScalar):
            return _expand(steps, step, index)
    return steps.add(Step("lookup", (value, *index), step.dtype))


def _expand(steps: Steps, step: Step, index: Index) -> int:
    """Returns one element of a primitive's result."""
    if step.name in scalar_ops.OPERATIONS:
        operands = (_element(steps, x, _within(steps, index, steps[x].shape)) for x in step.operands)
        return steps.add(step._replace(operands=tuple(operands), shape=()))
    if step.name in _REDUCTIONS:
        return _reduced(steps, step, index)
    if step.name in ("concatenate", "stack"):
        return _joined(steps, step, index)
    if step.name == "gather":
        return _gathered(steps, step, index)
    if step.name == "pick" or not step.operands:
        raise _NotScalar
    return _element(steps, step.operands[0], _moved(steps, step, index))


def _moved(steps: Steps, step: Step, index: Index) -> Index:
    """Returns the index into the operand of a primitive that only moves elements."""
    parameters = step.detail.parameters
    shape = steps[step.operands[0]].shape
    match step.name:
        case "broadcast_in_dim":
            return _within(steps, tuple(index[axis] for axis in parameters["broadcast_dimensions"]), shape)
        case "squeeze" | "reshape" if step.name == "squeeze" or parameters["dimensions"] is None:
            if [size for size in shape if size != 1] == [size for size in step.shape if size != 1]:
                kept = (i for i, size in zip(index, step.shape, strict=True) if size != 1)
                return tuple(steps.constant(0) if size == 1 else next(kept) for size in shape)
        case "slice" if set(parameters["strides"] or ()) <= {1}:
            starts = map(steps.constant, parameters["start_indices"])
            return tuple(map(functools.partial(_sum, steps), starts, index))
        case "dynamic_slice":
            rooms = (size - own for size, own in zip(shape, step.shape, strict=True))
            starts = map(functools.partial(_clamped, steps), step.operands[1:], rooms)
            return tuple(map(functools.partial(_sum, steps), starts, index))
    raise _NotScalar


def _reduced(steps: Steps, step: Step, index: Index) -> int:
    axes = step.detail.parameters["axes"]
    shape = steps[step.operands[0]].shape
    if not 0 < math.prod(shape[axis] for axis in axes) <= _MOST_REDUCED:
        raise _NotScalar
    kept = iter(index)
    choices = [map(steps.constant, range(size)) if axis in axes else [next(kept)] for axis, size in enumerate(shape)]
    elements = (_element(steps, step.operands[0], place) for place in itertools.product(*choices))
    return functools.reduce(functools.partial(steps.apply, _REDUCTIONS[step.name]), elements)


def _joined(steps: Steps, step: Step, index: Index) -> int:
    axis = step.detail.parameters["axis" if step.name == "stack" else "dimension"]
    place = _known(steps, index[axis])
    if place is None:
        raise _NotScalar
    if step.name == "stack":
        return _element(steps, step.operands[place], index[:axis] + index[axis + 1 :])
    for operand in step.operands:
        if place < steps[operand].shape[axis]:
            break
        place -= steps[operand].shape[axis]
    return _element(steps, operand, (*index[:axis], steps.constant(place), *index[axis + 1 :]))


def _gathered(steps: Steps, step: Step, index: Index) -> int:
    parameters = step.detail.parameters
    numbers = parameters["dimension_numbers"]
    if numbers.operand_batching_dims:
        raise _NotScalar
    array, starts = step.operands
    batch = tuple(i for axis, i in enumerate(index) if axis not in numbers.offset_dims)
    offsets = (index[axis] for axis in numbers.offset_dims)
    shape = steps[array].shape
    place = [steps.constant(0) if axis in numbers.collapsed_slice_dims else next(offsets) for axis in range(len(shape))]
    insides = []
    for entry, axis in enumerate(numbers.start_index_map):
        start = _with_32_bits_or_more(steps, _element(steps, starts, (*batch, steps.constant(entry))))
        most = shape[axis] - parameters["slice_sizes"][axis]
        place[axis] = _sum(steps, _clamped(steps, start, most), place[axis])
        insides += [steps.compare(lax.ge_p, start, 0), steps.compare(lax.le_p, start, most)]
    value = _element(steps, array, tuple(place))
    if parameters["mode"] != lax.GatherScatterMode.FILL_OR_DROP or not insides:
        return value
    is_inside = functools.reduce(functools.partial(steps.apply, lax.and_p), insides)
    return steps.apply(lax.select_n_p, is_inside, steps.constant(parameters["fill_value"], step.dtype), value)


def _within(steps: Steps, index: Index, shape: tuple[int, ...]) -> Index:
    """Returns the index into an operand that broadcasts."""
    return tuple(steps.constant(0) if size == 1 else i for i, size in zip(index, shape, strict=False))


def _known(steps: Steps, value: int) -> int | None:
    return int(steps[value].constant) if steps[value].name == "constant" else None


def _sum(steps: Steps, a: int, b: int) -> int:
    first = _known(steps, a)
    second = _known(steps, b)
    if first is not None and second is not None:
        return steps.constant(first + second)
    return b if first == 0 else a if second == 0 else steps.apply(lax.add_p, a, b, dtype=INT32)


def _clamped(steps: Steps, value: int, most: int) -> int:
    if most == 0 or _known(steps, value) is not None:
        return steps.constant(min(max(_known(steps, value) or 0, 0), most))
    value = _with_32_bits_or_more(steps, value)
    at_least_zero = steps.apply(lax.max_p, value, steps.constant(0, steps[value].dtype))
    return steps.as_int32(steps.apply(lax.min_p, at_least_zero, steps.constant(most, steps[value].dtype)))


def _with_32_bits_or_more(steps: Steps, value: int) -> int:
    return value if steps[value].dtype.itemsize >= 4 else steps.as_int32(value)
