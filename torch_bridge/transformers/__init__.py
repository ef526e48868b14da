"""jattn as an attention implementation of Hugging Face transformers.

Every model is tested with eager attention, so that defines what is right here, for masks and for keywords.
"""

from typing import Any

from torch_bridge.transformers import _apply, _attention, _continuous, _masks, _models, _patterns
from torch_bridge.transformers._apply import Layers

__all__ = ["Layers", "apply", "register"]


def register() -> None:
    """Makes `attn_implementation="jattn"` available."""
    try:
        import transformers
        from transformers import masking_utils
    except ImportError as error:
        raise ImportError("torch_bridge.transformers needs transformers 5 or newer") from error
    transformers.AttentionInterface.register("jattn", _attention.forward)
    transformers.AttentionInterface.register(_continuous.PREFIXED, _attention.forward)
    _continuous.take_the_way_of_flash_attention()
    transformers.AttentionMaskInterface.register("jattn", _masks.make_mask)
    _patterns.label_mask_functions(masking_utils)
    _models.serve_own_attention(transformers.PreTrainedModel)


def apply(model: Any) -> Layers:
    """Puts all of one model's attention on jattn: softmax layers, indexers, recurrent layers and their convolutions.

    It changes no weight and no other model. Packed documents are then kept apart in every layer.

    Args:
        model: A model of transformers, or a module that holds one. Call this before compiling or sharding it.

    Returns:
        The layers that jattn serves, and why it does not serve the others.
    """
    register()
    import transformers

    return _apply.serve(model, transformers.PreTrainedModel, transformers.PreTrainedConfig)
