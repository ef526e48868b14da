"""MiniMax's cache with beam search put right: transformers reorders its keys and values, but not its states."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.models.minimax import modeling_minimax


class MiniMaxCache(modeling_minimax.MiniMaxCache):
    """Pickles name this class."""

    def reorder_cache(self, beam_idx: Any) -> None:
        DynamicCache.reorder_cache(self, beam_idx)  # and not the parent's, which may learn to reorder the states
        for layer, state in enumerate(self.linear_cache):
            if isinstance(state, Tensor):
                self.linear_cache[layer] = state.index_select(0, beam_idx.to(state.device))


def keep_state(cache: Any, layer: int, state: Tensor) -> None:
    """Stores a layer's state so that it follows its beam. The model makes the cache, so that changes class here."""
    if type(cache) is modeling_minimax.MiniMaxCache:
        cache.__class__ = MiniMaxCache
    cache.set_linear_cache(layer, state)
