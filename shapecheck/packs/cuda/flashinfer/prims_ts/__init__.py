"""FlashInfer's task-scheduled kernels for Blackwell."""
