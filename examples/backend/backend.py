"""A small Ascend backend: it stores the new tokens, and attends to the paged cache."""

import torch
import torch_npu

CAUSAL = torch.ones(2048, 2048, dtype=torch.int8, device="npu").triu(1)


def forward(query, key, value, kv_cache, metadata, window):
    tokens = metadata.num_actual_tokens
    torch_npu._npu_reshape_and_cache(key, value, kv_cache[0], kv_cache[1], metadata.slot_mapping.int())
    output, _ = torch_npu.npu_fused_infer_attention_score(
        query[:tokens],
        kv_cache[0].flatten(2),
        kv_cache[1].flatten(2),
        atten_mask=CAUSAL,
        actual_seq_lengths=metadata.query_start_loc_cpu[1:].tolist(),
        actual_seq_lengths_kv=metadata.seq_lens_cpu.tolist(),
        block_table=metadata.block_table_tensor,
        num_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        scale=query.shape[2] ** -0.5,
        input_layout="TND",
        block_size=kv_cache.shape[2],
        **({"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0} if window else {"sparse_mode": 3}),
    )
    return output
