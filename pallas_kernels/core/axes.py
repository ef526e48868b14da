"""What the dimensions of an array run along, declared on the field that holds it.

    kv_starts: Annotated[Ref | None, Along("b")] = None

Sharding and `vmap` both follow from these declarations, so an array that has none is an error.
"""

import functools
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax


@dataclass(frozen=True)
class Along:
    """`letters` has one for each dimension.

    - "b" runs along the requests, and "t" along their tokens, whether as [batch, length] or flattened into rows.
    - "k" runs along the KV heads, and "h" along the query heads.
    - "-" is never split. "..." stands for any number of such dimensions.
    - "*" stands for any number of dimensions that are all independent, such as those of a merge's rows.
    """

    letters: str
    name: str | None = None  # of an operand whose sharding decides. The others are small, and follow
    repeats: bool = False  # whether the first dimension may be shorter than its axis, and then repeats along it
    held: bool = False  # a cache or pool, which must already lie as the call needs it
    summed: bool = False  # a gradient, of which the pieces along every axis that it lacks hold shares


WHOLE = Along("...")
"""An array that serves all requests and heads alike."""
PER_REQUEST = Along("b")
ONE_OR_PER_REQUEST = Along("b", repeats=True)

type Declaration = Along | Callable[[Any, Any], Along]
"""Where the letters depend on the call, a function of the field's owner and of the array gives them."""


class Declared(NamedTuple):
    array: Any
    along: Along


def declared(tree: Any, along: Along | None = None) -> list[Declared]:
    """Returns a pytree's leaves with their axes. The innermost field that declares any counts, and else `along`."""
    return [Declared(leaf, _look_up(tree, path, leaf, along)) for path, leaf in jax.tree.leaves_with_path(tree)]


@functools.cache
def declarations(kind: type) -> dict[str, Declaration]:
    """Returns those of a dataclass or a named tuple, by the name of the field."""
    hints = typing.get_type_hints(kind, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if typing.get_origin(hint) is typing.Annotated}


def _look_up(tree: Any, path: tuple[Any, ...], leaf: Any, along: Along | None) -> Along:
    node = tree
    for key in path:
        if not isinstance(key, jax.tree_util.GetAttrKey):
            node = node[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]
            continue
        kind: type = type(node)
        if (own := declarations(kind).get(key.name)) is not None:
            along = own if isinstance(own, Along) else own(node, leaf)
        node = getattr(node, key.name)
    if along is None:
        field = f"{type(tree).__name__}{jax.tree_util.keystr(path)}"
        raise TypeError(f"{field} holds an array but declares no axes: annotate the field with an Along")
    return along
