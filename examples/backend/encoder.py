"""An older path with a bug that the baseline accepts: the query loses its padding, but key and value keep theirs."""

import torch_npu


class EncoderAttentionImpl:
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output=None):
        tokens = attn_metadata.num_actual_tokens
        return torch_npu.npu_fused_infer_attention_score(
            query[:tokens],
            key,
            value,
            actual_seq_lengths=[tokens],
            actual_seq_lengths_kv=[tokens],
            num_heads=self.num_heads,
            num_key_value_heads=self.num_kv_heads,
            scale=self.scale,
            input_layout="TND",
        )[0]
