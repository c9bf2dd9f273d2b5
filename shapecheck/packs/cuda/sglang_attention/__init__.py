"""The attention kernels of SGLang and its kernel packages."""
