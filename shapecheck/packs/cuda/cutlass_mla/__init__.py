"""CUTLASS's decoding of latent attention on Blackwell."""
