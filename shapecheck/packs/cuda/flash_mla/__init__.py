"""FlashMLA, in `flash_mla`, vLLM and SGLang."""
