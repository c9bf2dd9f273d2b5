"""Stand-ins beside torch's own CPU attention, their memory at a long prefill, and the standard batches.

python benchmarks/stand_ins.py
"""

import re
import runpy
import subprocess
import sys
import time
import timeit
from pathlib import Path

import torch

from shapecheck import stand_ins
from shapecheck.testing import BATCHES

HEADS, KV_HEADS, WIDTH = 8, 2, 128


def calls(tokens, dtype):
    import flash_attn
    import torch_npu
    from vllm import vllm_flash_attn

    q, k, v = (torch.randn(tokens, heads, WIDTH, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
    offsets, mask = torch.tensor([0, tokens], dtype=torch.int32), torch.ones(2048, 2048, dtype=torch.int8).triu(1)
    fused = {"actual_seq_lengths": [tokens], "actual_seq_lengths_kv": [tokens], "atten_mask": mask, "sparse_mode": 3}
    fused |= {"input_layout": "TND", "num_heads": HEADS, "num_key_value_heads": KV_HEADS, "scale": WIDTH**-0.5}
    paged = {"seqused_k": offsets[1:], "block_table": torch.arange(tokens // 128, dtype=torch.int32)[None]}
    caches = [part.view(-1, 128, KV_HEADS, WIDTH) for part in (k, v)]
    atb = torch.full((2048, 2048), -torch.inf, dtype=dtype).triu(1), offsets[1:], WIDTH**-0.5, HEADS, KV_HEADS
    by_head = [part.transpose(0, 1)[None] for part in (q, k, v)]
    varlen = vllm_flash_attn.flash_attn_varlen_func
    return {
        "torch": lambda: torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True),
        "npu_fused_infer_attention_score": lambda: torch_npu.npu_fused_infer_attention_score(q, k, v, **fused),
        "_npu_flash_attention": lambda: torch_npu._npu_flash_attention(q, k, v, *atb, torch.empty_like(q)),
        "flash_attn_func": lambda: flash_attn.flash_attn_func(q[None], k[None], v[None], causal=True),
        "vLLM, paged": lambda: varlen(q, *caches, tokens, offsets, tokens, causal=True, **paged),
        "vLLM, window of 512": lambda: varlen(q, *caches, tokens, offsets, tokens, window_size=(511, 0), **paged),
        "vLLM, soft cap": lambda: varlen(q, *caches, tokens, offsets, tokens, causal=True, softcap=30.0, **paged),
    }


def speed(dtype):
    timed = calls(2048, dtype)
    rounds = [{name: timeit.timeit(call, number=1) for name, call in timed.items()} for _ in range(9)]
    best = {name: min(times[name] for times in rounds) for name in timed}
    for name, seconds in best.items():
        print(f"{dtype} {name:34} {seconds * 1e3:7.1f} ms {seconds / best['torch']:5.2f}x")


def peak_mebibytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def growth(name, tokens):
    """Peak memory is a high-water mark, so each figure takes a process of its own."""
    calls(256, torch.bfloat16)[name]()
    call = calls(tokens, torch.bfloat16)[name]
    before = peak_mebibytes()
    call()
    print(f"{name:34} {tokens:6} tokens: {peak_mebibytes() - before} MiB more")


def main():
    if sys.argv[1:]:
        growth(sys.argv[1], int(sys.argv[2]))
        return
    for dtype in (torch.bfloat16, torch.float16):
        speed(dtype)
    for name in ("npu_fused_infer_attention_score", "vLLM, soft cap"):
        for tokens in (5120, 10240, 20480):
            subprocess.run([sys.executable, __file__, name, str(tokens)], check=True)
    example, start = Path(__file__).parents[1] / "examples" / "backend", time.perf_counter()
    sys.path.append(str(example))
    check = runpy.run_path(str(example / "test_backend.py"))["check"]
    for batch in BATCHES:
        check(batch)
    print(f"{len(BATCHES)} standard batches through examples/backend: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with stand_ins("torch_npu", "flash_attn", "vllm.vllm_flash_attn"):
        main()
