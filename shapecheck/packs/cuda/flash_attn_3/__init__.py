"""FlashAttention 3, as `flash_attn_interface` and `flash_attn_3`."""
