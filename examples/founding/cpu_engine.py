"""Just enough of torch_npu, vLLM and vllm-gaudi for the reconstructions to run on a CPU.

Like a mock, these functions check nothing. The contracts come from `guard()`.
"""

import contextlib
import importlib
import sys
import types

import torch


def attend(q, k, v, causal):
    """One request; tensors are (tokens, heads, width). Returns the output and the log-sum-exp."""
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[2] ** -0.5
    if causal:
        scores += torch.full(scores.shape[1:], -torch.inf).triu(1 + len(k) - len(q))
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype), scores.logsumexp(-1)


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def _gather(cache, row, length):
    return cache[row.long()].flatten(0, 1)[:length]


def _decode(query, key, value, block_table, key_lengths, heads, kv_heads):
    rows = []
    for q, row, length in zip(query, block_table, key_lengths, strict=True):
        k, v = (_gather(cache, row, length).unflatten(1, (kv_heads, -1)) for cache in (key, value))
        rows.append(attend(q.unflatten(1, (heads, -1)), k, v, causal=False)[0].flatten(1))
    return torch.stack(rows)


def npu_incre_flash_attention(query, key, value, **given):
    sizes = given["num_heads"], given["num_key_value_heads"]
    return _decode(query, key, value, given["block_table"], given["actual_seq_lengths"], *sizes)


def npu_fused_infer_attention_score(query, key, value, **given):
    if given["input_layout"] == "BSH":
        sizes = given["num_heads"], given["num_key_value_heads"]
        return _decode(query, key, value, given["block_table"], given["actual_seq_lengths_kv"], *sizes), None
    ends = given["actual_seq_lengths"]
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    return torch.cat([attend(query[span], key[span], value[span], causal=True)[0] for span in spans]), None


def get_scheduler_metadata(batch_size, **given):
    return torch.zeros(1 + batch_size, dtype=torch.int32)


def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, seqused_k, block_table, causal, **given):
    parts = [
        attend(q[start:end], _gather(k, row, length), _gather(v, row, length), causal)
        for start, end, row, length in zip(cu_seqlens_q, cu_seqlens_q[1:], block_table, seqused_k, strict=False)
    ]
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], dim=1)


def warmup_range(config):
    """Doublings of the minimum while they are below the step, then multiples of the step."""
    low, step, high = config
    doublings = [low << shift for shift in range(step.bit_length()) if low << shift < step]
    return [size for size in (*doublings, *range(step, high + 1, step)) if low <= size <= high]


class AttentionImpl:
    pass


MODULES = {
    "torch_npu": [npu_incre_flash_attention, npu_fused_infer_attention_score],
    "vllm": [],
    "vllm.attention.backends.abstract": [AttentionImpl],
    "vllm.vllm_flash_attn": [get_scheduler_metadata, flash_attn_varlen_func],
    "vllm_gaudi.extension.bucketing.linear": [warmup_range],
}


@contextlib.contextmanager
def reconstruction(name):
    """Imports one reconstruction with these functions in place of the engines."""
    hidden = {module: sys.modules.get(module) for module in MODULES}
    for module, members in MODULES.items():
        sys.modules[module] = types.ModuleType(module)
        vars(sys.modules[module]).update({member.__name__: member for member in members})
    try:
        yield importlib.import_module(f"{__package__}.{name}")
    finally:
        for module, original in hidden.items():
            del sys.modules[module]
            sys.modules.update({module: original} if original else {})
