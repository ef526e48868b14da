"""jattn as an attention implementation of Hugging Face transformers.

Every model is tested with eager attention, so that defines what is right here, for masks and for keywords.
"""

from torch_bridge.transformers import _attention, _masks, _models, _patterns

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="jattn"` available."""
    try:
        import transformers
        from transformers import masking_utils
    except ImportError as error:
        raise ImportError("torch_bridge.transformers.register needs transformers 5 or newer") from error
    transformers.AttentionInterface.register("jattn", _attention.forward)
    transformers.AttentionMaskInterface.register("jattn", _masks.make_mask)
    _patterns.label_mask_functions(masking_utils)
    _models.serve_own_attention(transformers.PreTrainedModel)
