"""The attention kernels of TensorRT-LLM that FlashInfer ships."""
