"""vllm-ascend#2901: a decode kernel whose lengths cannot be updated is captured in a graph."""

import torch
import torch_npu

from shapecheck import capturing

from .cpu_engine import attend, noise

HEADS = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BSH", "block_size": 128}


def faulty_decode(query, keys, values, table, lengths):
    return torch_npu.npu_incre_flash_attention(
        query, keys, values, block_table=table, actual_seq_lengths=lengths, scale_value=0.125, **HEADS
    )


def repaired_decode(query, keys, values, table, lengths):
    output, _ = torch_npu.npu_fused_infer_attention_score(
        query, keys, values, block_table=table, actual_seq_lengths_kv=lengths, scale=0.125, **HEADS
    )
    return output


QUERY, KEYS, VALUES = noise(2, 1, 256, seed=0), noise(3, 128, 128, seed=1), noise(3, 128, 128, seed=2)
TABLE = torch.tensor([[2], [1]], dtype=torch.int32)


def faulty():
    with capturing():
        return faulty_decode(QUERY, KEYS, VALUES, TABLE, [17, 9])


def repaired():
    with capturing():
        return repaired_decode(QUERY, KEYS, VALUES, TABLE, [17, 9])


def expected():
    rows = [
        attend(q.view(1, 4, 64), KEYS[block, :n].view(n, 2, 64), VALUES[block, :n].view(n, 2, 64), causal=False)[0]
        for q, block, n in zip(QUERY, (2, 1), (17, 9), strict=True)
    ]
    return torch.stack(rows).flatten(2)
