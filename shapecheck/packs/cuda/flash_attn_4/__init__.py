"""FlashAttention 4, as `flash_attn.cute`."""
