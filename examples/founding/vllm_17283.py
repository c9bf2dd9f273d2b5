"""vllm#17283: a shared prefix runs as one request, but is planned for all of them."""

from types import SimpleNamespace

import torch
from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

from .cpu_engine import attend, noise


def prefix_arguments(planned_requests, tokens, prefix_length):
    offsets = torch.tensor([0, tokens], dtype=torch.int32)
    key_lengths = torch.tensor([prefix_length], dtype=torch.int32)
    sizes = {"max_seqlen_q": tokens, "max_seqlen_k": prefix_length, "cu_seqlens_q": offsets, "causal": False}
    plan = get_scheduler_metadata(
        batch_size=planned_requests,
        cache_seqlens=key_lengths,
        num_heads_q=4,
        num_heads_kv=2,
        headdim=64,
        page_size=16,
        **sizes,
    )
    return {"scheduler_metadata": plan, "seqused_k": key_lengths, **sizes}


class FaultyMetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        batch = common_attn_metadata
        return prefix_arguments(batch.num_reqs, batch.num_actual_tokens, common_prefix_len)


class RepairedMetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        return prefix_arguments(1, common_attn_metadata.num_actual_tokens, common_prefix_len)


# Eight requests decode one token each, and share the first two blocks.
QUERY, KEYS, VALUES = noise(8, 4, 64, seed=0), noise(4, 16, 2, 64, seed=1), noise(4, 16, 2, 64, seed=2)
BATCH = SimpleNamespace(num_reqs=8, num_actual_tokens=8)


def run(builder):
    table = torch.tensor([[1, 3]], dtype=torch.int32)
    prefix = builder.build(32, BATCH)
    return flash_attn_varlen_func(
        QUERY, KEYS, VALUES, block_table=table, fa_version=3, return_softmax_lse=True, **prefix
    )[0]


def faulty():
    return run(FaultyMetadataBuilder())


def repaired():
    return run(RepairedMetadataBuilder())


def expected():
    return attend(QUERY, torch.cat([KEYS[1], KEYS[3]]), torch.cat([VALUES[1], VALUES[3]]), causal=False)[0]
