"""What the guards of CUDA's and torch's attention cost, beside that of Ascend's fused attention.

python benchmarks/cuda_guards.py [--rounds 300]

Each call has 256 requests, and goes to a function that does nothing. A time is the thread's CPU time, the least of
the interleaved rounds. It fails if a guard costs more than fused attention's.
"""

import argparse
import sys
import time
import types

import fused
import torch
import torch.nn.attention.varlen as varlen
from fused import BLOCK, COLUMNS, HEADS, KEY_HEADS, WIDTH, on_device

from shapecheck import guard
from shapecheck.core.base import counts

REQUESTS, CALLS, FP8 = 256, 16, torch.float8_e4m3fn
PAGES, FUSED = REQUESTS * COLUMNS, "torch_npu's fused attention"


def module(name, **members):
    parent, _, last = name.rpartition(".")
    made = sys.modules.setdefault(name, types.ModuleType(name))
    vars(made).update(members)
    if parent:
        module(parent, **{last: made})
    return made


def nothing(*parameters):
    """Guards name positional arguments by the function's own signature."""
    return eval(f"lambda {', '.join([*parameters, '**options'])}: None")


def wrapper(constructed, planned, run):
    methods = {"__init__": constructed, "plan": planned, "run": run}
    return type("Wrapper", (), {name: nothing("self", *given.split()) for name, given in methods.items()})


def ints(*shape):
    return on_device(*shape, dtype=torch.int32)


def packed(rows=4 * REQUESTS):
    return on_device(rows, HEADS, WIDTH), on_device(rows, KEY_HEADS, WIDTH), on_device(rows, KEY_HEADS, WIDTH)


def torch_calls():
    parameters = "query key value cu_seq_q cu_seq_k max_q max_k".split()
    varlen.varlen_attn, varlen.varlen_attn_out = nothing(*parameters), nothing("out", *parameters)
    options = {"window_size": (-1, 0), "enable_gqa": True}

    def plain():
        return *packed(), ints(REQUESTS + 1), ints(REQUESTS + 1), 4, 4

    def paged():
        cache = [on_device(PAGES, 256, KEY_HEADS, WIDTH) for _ in range(2)]
        arguments = (packed()[0], *cache, ints(REQUESTS + 1), None, 4, 4096)
        return arguments, {**options, "seqused_k": ints(REQUESTS), "block_table": ints(REQUESTS, COLUMNS)}

    yield "varlen_attn", lambda: (varlen.varlen_attn, plain(), options)
    yield "varlen_attn, paged", lambda: (varlen.varlen_attn, *paged())
    yield "varlen_attn_out", lambda: (varlen.varlen_attn_out, (packed()[0], *plain()), options)


def flashinfer_calls():
    decode = module("flashinfer.decode", trtllm_batch_decode_with_kv_cache=nothing())
    ragged = wrapper("float_workspace_buffer", "qo_indptr kv_indptr num_qo_heads num_kv_heads head_dim_qk", "q k v")
    module("flashinfer", BatchPrefillWithRaggedKVCacheWrapper=ragged)
    sparse = wrapper("", "device batch_size num_qo_heads", "query kv_cache indices lengths")
    module("flashinfer.attention.prims_ts", BatchSparseMLADecodePagedTSWrapper=sparse)
    workspace = on_device(2**29, dtype=torch.uint8)

    def trtllm():
        given = {"query": on_device(REQUESTS, HEADS, WIDTH), "kv_cache": on_device(PAGES, 2, KEY_HEADS, 64, WIDTH)}
        given |= {"workspace_buffer": workspace, "block_tables": ints(REQUESTS, COLUMNS), "seq_lens": ints(REQUESTS)}
        given |= {"max_seq_len": 2048, "bmm1_scale": 0.1, "bmm2_scale": 1.0, "out": on_device(REQUESTS, HEADS, WIDTH)}
        return decode.trtllm_batch_decode_with_kv_cache, (), given

    def ragged_plan(is_on_host):
        ends = [torch.arange(REQUESTS + 1, dtype=torch.int32) * 4 if is_on_host else ints(REQUESTS + 1) for _ in "qk"]
        options = {"causal": True, "q_data_type": torch.bfloat16}
        return ragged(workspace).plan, (*ends, HEADS, KEY_HEADS, WIDTH), options

    def sparse_plan():
        options = {"max_topk": 2048, "q_dtype": FP8, "qk_rope_head_dim": 64, "return_lse": True}
        return sparse().plan, ("cuda", REQUESTS, 64), options

    def sparse_run():
        query, cache = on_device(REQUESTS, 1, 64, 576, dtype=FP8), on_device(PAGES, 576, dtype=FP8)
        options = {"out": on_device(REQUESTS, 1, 64, 512), "lse": on_device(REQUESTS, 1, 64, dtype=torch.float32)}
        options |= {"softmax_scale": 0.1, "output_scale": 1.0, "validate": False}
        return after(*sparse_plan()), (query, cache, ints(REQUESTS, 2048), ints(REQUESTS)), options

    yield "TensorRT-LLM decode", trtllm
    yield "ragged plan, offsets on the host", lambda: ragged_plan(True)
    yield "ragged plan, offsets on the device", lambda: ragged_plan(False)
    yield "ragged run", lambda: (after(*ragged_plan(True)), packed(), {"out": packed()[0]})
    yield "sparse MLA plan", sparse_plan
    yield "sparse MLA run", sparse_run


def after(plan, arguments, options):
    plan(*arguments, **options)
    return plan.__self__.run


def other_calls():
    sm120 = module("sglang.kernels.ops.attention.flash_mla_sm120", flash_mla_with_kvcache_sm120=nothing())
    mla = module("flash_mla", flash_mla_sparse_fwd_small_heads=nothing(*"q kv indices sm_scale active_heads".split()))
    msa = wrapper("", "topk_indices page_table seq_lens", "q paged_kv_cache")
    module("inference.msa_v1.attention.decode.q8kv4", BatchDecodeWithPagedKVCacheWrapper=msa)

    def on_sm120():
        given = {"q": on_device(REQUESTS, 1, 64, 512), "k_cache": on_device(PAGES, 256, 1, 584, dtype=FP8)}
        given |= {"indices": ints(REQUESTS, 1, 128), "topk_length": ints(REQUESTS), "head_dim_v": 512}
        return sm120.flash_mla_with_kvcache_sm120, (), given | {"attn_sink": on_device(64, dtype=torch.float32)}

    def small_heads():
        tensors = on_device(REQUESTS, 64, 576), on_device(PAGES, 1, 576), ints(REQUESTS, 1, 2048)
        return mla.flash_mla_sparse_fwd_small_heads, (*tensors, 0.1, 32), {}

    def msa_plan():
        return msa().plan, (ints(REQUESTS, 4, 16), ints(REQUESTS, COLUMNS), ints(REQUESTS)), {"q_len_per_req": 1}

    def msa_run():
        cache = tuple(on_device(PAGES, 4, BLOCK, 64, dtype=torch.uint8) for _ in "kv")
        scales = tuple(on_device(PAGES, 4, BLOCK, 8, dtype=FP8) for _ in "kv")
        return after(*msa_plan()), (on_device(REQUESTS, 64, WIDTH, dtype=FP8), cache), {"kv_cache_sf": scales}

    yield "FlashMLA on SM120", on_sm120
    yield "FlashMLA for small heads", small_heads
    yield "MSA plan", msa_plan
    yield "MSA run", msa_run


def least_times(jobs, rounds):
    least = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, calls in jobs.items():
            start = time.thread_time_ns()
            for function, arguments, options in calls:
                function(*arguments, **options)
            least[name] = min(least[name], (time.thread_time_ns() - start) / len(calls) / 1000)
    return least


def checked_calls(name, make):
    """A call that no guard sees would be timed as a cheap one."""
    calls = [make() for _ in range(CALLS)]
    before = counts.snapshot().held.total()
    least_times({name: calls}, 1)
    assert counts.snapshot().held.total() > before, f"{name} is not guarded"
    return calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    fused._setup_privateuseone_for_python_backend()
    module("torch_npu", npu_fused_infer_attention_score=fused.npu_fused_infer_attention_score)
    makers = [*torch_calls(), *flashinfer_calls(), *other_calls()]
    with guard():
        jobs = {FUSED: [(fused.decode, arguments, {}) for arguments in fused.decodes(REQUESTS)]}
        jobs |= {name: checked_calls(name, make) for name, make in makers}
        least = least_times(jobs, rounds)
    assert not counts.snapshot().violated
    for name, each in least.items():
        print(f"{name:40}{each:8.1f} µs a call{each / least[FUSED]:8.2f} times fused attention's")
    return max(least.values()) > least[FUSED]


if __name__ == "__main__":
    sys.exit(main())
