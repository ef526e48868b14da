"""The drop-ins for flash_attn, FlashInfer and SGLang."""
