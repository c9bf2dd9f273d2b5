"""Plans, capture, settings and allocations in code without annotations."""

import os

import torch
import torch_npu
from vllm import vllm_flash_attn as flash
from vllm_gaudi.extension.bucketing import linear


class SharedPrefixMetadataBuilder:
    def build(self, num_reqs, num_actual_tokens, max_query_len, common_prefix_len):
        def plan(count, lens):
            return flash.get_scheduler_metadata(count, 1, self.longest, 8, 2, 64, lens)  # error: plan-batch-mismatch

        shared = torch.tensor([common_prefix_len], dtype=torch.int32, device=self.device)
        flash.get_scheduler_metadata(1, 1, self.longest, 8, 2, 64, shared)
        flash.get_scheduler_metadata(num_reqs, 1, self.longest, 8, 2, 64, self.lens[:num_reqs])
        flash.get_scheduler_metadata(num_reqs, 1, self.longest, 8, 2, 64, self.lens)  # error: plan-batch-mismatch
        flash.get_scheduler_metadata(num_reqs, 1, 9, 8, 2, 64, self.lens[:num_reqs].long())  # error: dtype-mismatch
        return plan(num_reqs, shared) if common_prefix_len else None


def plan_against_call(q, k, v, offsets, used, table):
    plan = flash.get_scheduler_metadata(len(used), 4, 64, q.shape[1], k.shape[-2], q.shape[2], used, num_splits=8)
    flash.flash_attn_varlen_func(  # error: plan-splits-mismatch
        q, k.view(-1, 16, 2, 64), v, 4, offsets, 64, seqused_k=used, block_table=table, scheduler_metadata=plan, fa_version=3
    )


def decode(q, k, v, lens):
    torch_npu.npu_incre_flash_attention(q, k, v)
    torch_npu.npu_incre_flash_attention(q, k, v, actual_seq_lengths=lens)  # warning: lengths-frozen-in-graph
    with torch.npu.graph(torch.npu.NPUGraph()):
        torch_npu.npu_incre_flash_attention(q, k, v, actual_seq_lengths=[3])  # error: lengths-frozen-in-graph
        torch_npu.npu_fused_infer_attention_score(q, k, v, actual_seq_lengths_kv=lens, scale=0.1)
    torch_npu.npu_fused_infer_attention_score(q, k, v, scale=0.1, scale_value=0.1)  # error: unknown-argument
    torch_npu.npu_fused_infer_attention_score(q, k, v, scale=0.1, input_layout="THD")  # error: unknown-layout


def setting(name, default):
    return int(os.getenv(f"BUCKET_{name}".upper(), default))


def clamps_one_end(limit):
    low, high = (setting(name, default) for name, default in [("low", 1), ("high", 64)])
    return linear.warmup_range([low, 1, min(high, limit)])  # error: bucket-min-above-max


def clamps_both_ends(limit):
    high = min(setting("high", 64), max(limit, 1))
    return linear.warmup_range((min(setting("low", 1), high), 1, high))


def a_setting_is_valid_by_itself(q, k, v, table, lens):
    size = setting("block", 128)
    torch_npu.npu_fused_infer_attention_score(q, k, v, block_table=table, block_size=size, actual_seq_lengths_kv=lens, scale=0.1)


def masks(new, old, width, step):
    rows = sum(new)
    torch.zeros(rows, width)
    torch.zeros(width, width)
    torch.full((rows, max(old) + 1), 1.0)  # warning: quadratic-allocation
    torch.empty(step.num_actual_tokens, step.max_seq_len)  # warning: quadratic-allocation


def placeholder(q, k, v, step):
    mask = step.mask if step.has_prefill else None
    if step.needs_mask:
        torch_npu.npu_fused_infer_attention_score(q, k, v, atten_mask=mask, sparse_mode=3, input_layout="TND", scale=0.1, **step.more)


def deliberate(q, k, v, pytest):
    with pytest.raises(RuntimeError):
        torch_npu.npu_fused_infer_attention_score(q, k, v, scale=0.1, input_layout="THD")


def tests_options_that_are_not_known(q, k, v, table, **options):
    options[table.name] = q.squeeze((0, -1))
    if options:
        torch_npu.npu_fused_infer_attention_score(q, k, v, scale=0.1, input_layout="THD")  # error: unknown-layout


def tiles(sizes, ranges, requests, new, old):
    torch.zeros(max(height for height, _ in sizes), max(width for _, width in sizes))
    torch.zeros(max(new) + 1, max(new) + 1), torch.zeros(max(new), max(old))
    torch.zeros(max(sizes.query_lens), max(sizes.seq_lens))  # warning: quadratic-allocation
    labels = sum(end - start for start, end in ranges)
    torch.zeros(labels, labels)
    torch.zeros(sum(q for q, _ in requests), max(k for _, k in requests))  # warning: quadratic-allocation
    longest = max(len(request) for request in requests)
    torch.zeros(longest, longest)  # warning: quadratic-allocation
    torch.zeros(sum(new), max(a + b for a, b in zip(new, old)))  # warning: quadratic-allocation
