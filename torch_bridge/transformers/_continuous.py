"""Continuous batching: `generate_batch`, and the manager behind it. Requests are packed, and the cache is paged.

transformers knows three kinds of attention there, by name. jattn takes the way of FlashAttention, which builds no mask,
captures CUDA graphs and decodes through a page table.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_bridge._cache import PagedKVCache
from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.transformers import _keywords

PREFIXED = "paged|jattn"
"""The implementation's name in the releases where attention itself updates the cache, such as 5.17."""

_NAMES = "jattn", PREFIXED
_OF_THE_BATCH = frozenset(
    {"cache", "read_index", "write_index", "block_table", "k_cache", "v_cache", "max_seqlen_q", "max_seqlen_k"}
    | {"logits_indices", "logits_processor_args"}
)
_NOT_SERVED = "position_bias", "indices", "sinks"


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float | None, given: dict[str, Any]) -> Tensor:
    """Takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim]."""
    _keywords.require_known(module, {name: x for name, x in given.items() if name not in _OF_THE_BATCH})
    for name in _NOT_SERVED:
        if given.get(name) is not None:
            raise NotImplementedError(f"continuous batching on jattn does not take {type(module).__name__}'s {name}")
    window = _window(module)
    offsets_k = given["cu_seq_lens_k"]
    if isinstance(offsets_k, dict):
        offsets_k = offsets_k["full_attention" if window is None else "sliding_attention"]
    options = {"causal": True, "scale": scale, "softcap": given.get("softcap"), "sinks": given.get("s_aux")}
    options |= {} if window is None else {"window": (window - 1, None)}
    q = q[0].transpose(0, 1).to(v.dtype)
    k = k.to(v.dtype)
    cache = given.get("cache")

    if given.get("block_table") is None:
        if cache is None:  # the layer has gathered its keys
            k, v = (x[0].transpose(0, 1) for x in (k, v))
        else:
            k, v = cache.update(k, v, module.layer_idx, given["read_index"], given["write_index"])
        return FUNCTIONS["varlen_attention"](q, k, v, given["cu_seq_lens_q"], offsets_k, **options)[None]

    pages, table = _pages(module, given)
    requests = q.shape[0]  # each has one token
    places = table[:requests], offsets_k[: requests + 1].diff()
    FUNCTIONS["append_kv"](pages, k.permute(2, 0, 1, 3), v.permute(2, 0, 1, 3), *places)
    return FUNCTIONS["paged_attention"](q[:, None], pages, *places, **options).transpose(0, 1)


def _window(module: Any) -> int | None:
    """The cache reads it from the configuration too, and not every layer passes it on."""
    config = module.config
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or None) if slides else None


def _pages(module: Any, given: dict[str, Any]) -> tuple[PagedKVCache, Tensor]:
    """Returns the layer's cache and its page table."""
    if (cache := given.get("cache")) is None:
        return PagedKVCache(given["k_cache"], given["v_cache"]), given["block_table"]
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    k, v = (x[layer].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
    return PagedKVCache(k, v), given["block_table"][group]


@functools.cache
def take_the_way_of_flash_attention() -> None:
    from transformers import AttentionInterface
    from transformers.generation.continuous_batching import cache, continuous_api, initialization

    has_prefixes = "paged|sdpa" in AttentionInterface()
    manager: Any = continuous_api.ContinuousBatchingManager
    switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def keep_jattn(self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        name = model.config._attn_implementation
        if name not in _NAMES:
            switch(self, model, *arguments, **keywords)
        elif has_prefixes and name != PREFIXED:
            model.set_attn_implementation(PREFIXED)
            self._original_attn_impl = name

    manager.switch_to_cb_friendly_attn = keep_jattn
    for module in (cache, initialization):
        _answer_for_jattn(module, "is_flash_attention_requested", True)
    # These are asked only whether there is a function for page tables.
    _answer_for_jattn(initialization, "lazy_import_paged_flash_attention", (attend, attend))
    _answer_for_jattn(initialization, "lazy_import_flash_attention", ((attend, attend, attend), None))


def _answer_for_jattn(module: Any, name: str, answer: Any) -> None:
    """Wraps a function of a configuration or an implementation's name, if this release of the module has it."""
    original: Callable[..., Any] | None = getattr(module, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def function(*arguments: Any, **keywords: Any) -> Any:
        asked = getattr(arguments[0], "_attn_implementation", arguments[0]) if arguments else None
        return answer if asked in _NAMES else original(*arguments, **keywords)

    setattr(module, name, function)
