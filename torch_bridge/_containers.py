"""Makes a cache's class known to whatever maps, saves or loads nests of tensors."""

from typing import Any

import jax
import torch

from torch_bridge._tensors import private


def container[Cache](kind: type[Cache]) -> type[Cache]:
    """torch's pytrees count None as a leaf, so there a cache has only the leaves that are present."""

    def flatten_with_names(cache: Any) -> tuple[dict[str, Any], Any]:
        leaves, static = cache.tree_flatten_with_keys()
        present = {key.name: leaf for key, leaf in leaves if leaf is not None}
        return present, (static, tuple(key.name in present for key, _ in leaves))

    def unflatten(leaves: Any, context: Any) -> Cache:
        static, is_present = context
        given = iter(leaves)
        return kind.tree_unflatten(static, [next(given) if flag else None for flag in is_present])  # type: ignore[attr-defined]

    private.register_pytree(kind, flatten_with_names, unflatten)
    torch.serialization.add_safe_globals([kind])
    return jax.tree_util.register_pytree_with_keys_class(kind)
