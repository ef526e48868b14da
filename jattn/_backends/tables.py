"""Small arrays that follow from others, computed without leaving the kernels."""

from typing import Any

import jax
import jax.numpy as jnp

from jattn._backends import dispatch
from pallas_kernels.problems.table import Table


def computed(*trees: Any) -> Any:
    """Puts its array in the place of each `Table`, with at most one kernel. Other leaves pass."""
    values, tree = jax.tree.flatten(trees, is_leaf=lambda x: isinstance(x, Table))
    tables = {i: x for i, x in enumerate(values) if isinstance(x, Table)}
    made = {i: jnp.zeros(x.shape, x.dtype) for i, x in tables.items() if 0 in x.shape}
    if work := {i: jax.tree.map(_addressable, x) for i, x in tables.items() if i not in made}:
        types = [table.result_type() for table in work.values()]
        results = dispatch.run("tabulate", (list(work.values()),), types, backend=None)
        made |= dict(zip(work, results, strict=True))
    return jax.tree.unflatten(tree, [made.get(i, x) for i, x in enumerate(values)])


def _addressable(operand: Any) -> Any:
    return operand if operand.size else jnp.zeros((1,) * operand.ndim, operand.dtype)
