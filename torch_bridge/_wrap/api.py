"""Makes a JAX function over pytrees a differentiable torch function."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from jattn._inputs import checks
from torch_bridge._tensors import autograd, dlpack, memory, private
from torch_bridge._tensors.context import keeping_context
from torch_bridge._wrap import statics
from torch_bridge._wrap.traced import Traced


def wrap(
    fn: Callable[..., Any], *, donate_argnums: int | Sequence[int] = (), donate_argnames: str | Sequence[str] = ()
) -> Callable[..., Any]:
    """Turns a JAX function into a differentiable torch function, which is compiled once per signature.

    Args:
        fn: A function of pytrees. Leaves that are not arrays are static.
        donate_argnums: The positions of arguments whose tensors are updated in place, with the results of their shapes
            and types, in order. If `fn` returns a dict, the entry under an argument's name is its new value.
        donate_argnames: The same by name.

    Returns:
        The function on pytrees of tensors.
    """
    donated = _donated(fn, donate_argnums, donate_argnames)
    traces: dict[Any, Traced] = {}

    @functools.wraps(fn)
    @keeping_context
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        memory.require_not_traced("a function from wrap")
        leaves, tree = jax.tree.flatten((arguments, keywords))
        places: dict[int, Any] = {
            i: _is_key(x) and x.dtype for i, x in enumerate(leaves) if isinstance(x, Tensor | jax.Array | np.ndarray)
        }
        tensors = _as_tensors([leaves[i] for i in places])
        if private.is_in_forward_mode():
            autograd.refuse_tangents(tensors)
        wanted = tuple(i for i, x in enumerate(tensors) if x.requires_grad) if torch.is_grad_enabled() else ()
        static_leaves = [None if i in places else x for i, x in enumerate(leaves)]
        types = ((x.shape, x.dtype) for x in tensors)
        structure = statics.key_of_structure(tree)
        key = structure, wanted, checks.mode(), *places.items(), *map(statics.key, static_leaves), *types
        if key not in traces:
            given: list[Any] = [*enumerate(arguments), *sorted(keywords.items())]
            names = [donated.get(label) for label, x in given for _ in jax.tree.leaves(x)]
            if any(names[i] and not isinstance(leaves[i], Tensor) for i in places):
                raise TypeError("a donated argument is updated in place, so its arrays must be tensors")

            def flat(*arrays: Any) -> Any:
                given = dict(enumerate(static_leaves))
                for (i, key_type), array in zip(places.items(), arrays, strict=True):
                    given[i] = jax.random.wrap_key_data(array, dtype=key_type) if key_type else array
                arguments, keywords = jax.tree.unflatten(tree, given.values())
                return fn(*arguments, **keywords)

            traces[key] = Traced(flat, tensors, wanted, {n: names[i] for n, i in enumerate(places) if names[i]})
        if any(tensors[n] is not leaves[i] for n, i in enumerate(places) if n in traces[key].donated):
            raise TypeError("a donated argument is updated in place, so its tensors must be plain ones")
        return traces[key](tensors)

    return torch.compiler.disable(wrapped)


def _donated(fn: Callable[..., Any], *choices: Any) -> dict[int | str, str]:
    """The name of each donated argument, by its position and by that name."""
    labels = {label for x in choices for label in ([x] if isinstance(x, int | str) else x)}
    parameters = inspect.signature(fn).parameters.values() if labels else ()
    positional = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    names = {x.name for x in parameters}
    kinds = {x.kind for x in parameters}
    for label in labels:
        if isinstance(label, int):
            exists = label >= 0 and (label < len(positional) or inspect.Parameter.VAR_POSITIONAL in kinds)
        else:
            exists = label in names or inspect.Parameter.VAR_KEYWORD in kinds
        if not exists:
            raise ValueError(f"the function has no argument {label!r} to donate")
    both = {label: name for i, name in enumerate(positional) if labels & {i, name} for label in (i, name)}
    return {label: str(label) for label in labels} | both


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_tensors(arrays: list[Any]) -> list[Tensor]:
    """The tensors among them decide whether a call runs on a GPU."""
    kinds = {x.is_cpu for x in arrays if isinstance(x, Tensor)}

    def convert(array: Any) -> Tensor:
        if isinstance(array, np.ndarray) and array.dtype.kind in "iu":  # JAX would truncate them
            return torch.from_numpy(np.array(array))
        if isinstance(array, np.ndarray):
            array = jax.device_put(array, dlpack.side_of(torch.device("cpu")).jax_device)
        tensor = dlpack.to_torch(jax.random.key_data(array) if _is_key(array) else array)
        return tensor.cpu() if kinds == {True} else tensor

    return [memory.real("an argument", x) if isinstance(x, Tensor) else convert(x) for x in arrays]
