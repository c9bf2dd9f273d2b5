"""The layer's sizes reach a base's constructor through a subclass that hands them on unseen."""

import torch


class Grouped:
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.rank = 0


class PlainAttentionImpl:
    def __init__(self, num_heads, head_size, scale, num_kv_heads, **options):
        self.heads, self.width = num_heads, head_size


class ChipAttentionImpl(Grouped, PlainAttentionImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata):
        torch.zeros(self.heads, self.width).view(self.width, self.heads)
        return torch.zeros(self.heads, 2).view(self.width, 2)  # error: reshape-mismatch
