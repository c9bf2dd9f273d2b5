"""What `flash_attn` and `vllm.vllm_flash_attn` provide."""
