"""Masks by blocks of 128 queries and 128 keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.xla import tile_kinds
from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from jattn._masks import tracing
from jattn._masks.operands import Numbering, pair_function
from jattn._masks.tracing import Rule, Traced
from pallas_kernels.problems.patches import BLOCK
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.tile_kinds import TileShape

type Shape = tuple[int, int, int, int]


@jax.tree_util.register_pytree_node_class
class BlockMask:
    """A mask that says of each block of 128 queries and 128 keys whether to skip it, to take it, or to ask a rule.

    It is a pytree, with the kinds and the arrays that the rule closes over for leaves. It has no gradient.

    Args:
        kinds: [batch or 1, heads or 1, ceil(queries / 128), ceil(keys / 128)]. 0 hides a block, 2 shows all of it,
            and 1 shows the pairs that the rule allows.
        rule: A function of (b, h, i, j), as `attention` takes it. Without one, a kind of 1 counts as 2.
    """

    kinds: Any
    rule: Traced | None
    shape: Shape | None  # that `block_mask` made it for

    def __init__(self, kinds: Values, rule: Rule | Traced | None = None) -> None:
        array = arguments.as_array("kinds", kinds)
        arguments.require_shape("kinds", array, ("batch", "heads", "query blocks", "key blocks"))
        if array.dtype not in (bool, jnp.int8, jnp.uint8):
            array = arguments.integers("kinds", array, array.shape)
        if rule is not None and not callable(rule) and not isinstance(rule, Traced):
            raise TypeError(f"rule must be a function of (b, h, i, j) or None, got {type(rule).__name__}")
        self.kinds = array
        self.rule = tracing.trace_rule("rule", rule) if callable(rule) else rule
        self.shape = None

    def __repr__(self) -> str:
        return f"BlockMask({self.kinds!r}, {'no' if self.rule is None else 'with a'} rule)"

    def tree_flatten(self) -> tuple[tuple[Any, Any], Shape | None]:
        """Serves JAX, as a pytree's."""
        return (self.kinds, self.rule), self.shape

    @classmethod
    def tree_unflatten(cls, shape: Shape | None, children: tuple[Any, Any]) -> "BlockMask":
        """Serves JAX, as a pytree's."""
        mask = object.__new__(cls)
        mask.kinds, mask.rule = children
        mask.shape = shape
        return mask


def block_mask(rule: Rule, shape: Shape) -> BlockMask:
    """Finds the blocks that a rule hides and those that it shows whole, without asking it about each pair.

    Args:
        rule: A function of (b, h, i, j), as `attention` takes it. It may close over arrays, traced ones too.
        shape: (batch, heads, queries, keys). The first two may be 1 if the rule does not read b, or h.

    Returns:
        A mask for `attention`. Its kinds have size 1 along the batch or the heads if the rule does not read that index.
        A block that the rule's bounds leave in doubt has the kind 1.
    """
    if not callable(rule):
        raise TypeError(f"rule must be a function of (b, h, i, j), got {type(rule).__name__}")
    if not isinstance(shape, tuple | list) or len(shape) != 4:
        raise ValueError(f"shape must be (batch, heads, queries, keys), got {shape!r}")
    batch, heads, queries, keys = (arguments.size(f"shape[{i}]", size, least=0) for i, size in enumerate(shape))
    sizes = batch, heads, queries, keys
    if 0 in sizes:
        return BlockMask(jnp.zeros((1, 1, -(-queries // BLOCK), -(-keys // BLOCK)), jnp.int8))
    traced = tracing.trace_rule("rule", rule)
    return BlockMask.tree_unflatten(sizes, (_kinds(traced, sizes), traced))


@functools.partial(jax.jit, static_argnames="shape")
def _kinds(rule: Traced, shape: Shape) -> Array:
    batch, heads, *lengths = shape
    queries, keys = (Numbering(Segments(None, None, batch, batch * length)) for length in lengths)
    masks = (pair_function(rule, queries, keys, heads),)
    tile = TileShape(BLOCK, BLOCK)
    sizes = [size if name in rule.formula.inputs else 1 for name, size in (("request", batch), ("head", heads))]
    sizes += [-(-length // BLOCK) for length in lengths]
    request, head, row, column = jnp.ix_(*(jnp.arange(size, dtype=jnp.int32) for size in sizes))
    corners = tile_kinds.patch(request, head, (row * BLOCK, None), (column * BLOCK, None))
    is_full, may_be_seen = tile_kinds.classify(masks, tile_kinds.extremes(masks, tile), tile, corners)
    return jnp.broadcast_to(is_full.astype(jnp.int8) + may_be_seen.astype(jnp.int8), sizes)
