"""What a subclass's constructor hands on unseen, and metadata that a base from another package names."""

import torch
from vllm.v1.attention.backends.mla.common import MLACommonMetadataBuilder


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
        if layer.is_first:
            return torch.zeros(self.heads, 2).view(self.width, 2)  # error: reshape-mismatch
        return torch.zeros(2, len(attn_metadata.ends)).view(len(attn_metadata.sizes), 2)  # error: reshape-mismatch


class ChipMetadataBuilder(MLACommonMetadataBuilder):
    def build(self, common_prefix_len, common_attn_metadata):
        return self.metadata_cls(ends=common_attn_metadata.query_start_loc, sizes=common_attn_metadata.seq_lens)
