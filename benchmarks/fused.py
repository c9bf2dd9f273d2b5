"""What a guard costs on a paged decode of Ascend's fused attention, beside jaxtyping + beartype on three shapes.

python benchmarks/fused.py
"""

import importlib
import statistics
import sys
import time
import types

import torch
from contract import batches, with_jaxtyping_shapes_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from shapecheck import guard
from shapecheck.core.base import counts

BLOCK, COLUMNS, HEADS, KEY_HEADS, WIDTH = 128, 32, 32, 8, 128


def npu_fused_infer_attention_score(query, key, value, **options):
    """Does nothing, so the time is that of the guard and the bare call."""


def on_device(*shape, dtype=torch.bfloat16):
    """A plain tensor without storage, on the device type that torch_npu uses."""
    return torch._C._acc.create_empty_tensor(shape, dtype)


def decodes(requests, blocks=None, host_table=False):
    """Sixteen calls, each with tensors and lengths of its own. By default the cache could fill the table."""
    blocks = blocks or requests * COLUMNS
    for _ in range(16):
        if host_table:
            table = torch.randint(blocks, (requests, COLUMNS), dtype=torch.int32)
        else:
            table = on_device(requests, COLUMNS, dtype=torch.int32)
        query = on_device(requests, HEADS, WIDTH)
        key, value = (on_device(blocks, BLOCK, KEY_HEADS * WIDTH) for _ in range(2))
        mask = on_device(2048, 2048, dtype=torch.int8)
        key_lengths = torch.randint(1, BLOCK * COLUMNS, (requests,)).tolist()
        yield query, key, value, mask, table, list(range(1, requests + 1)), key_lengths


def as_operator(library):
    """The kernel as torch_npu has it, with two overloads. Dispatch is left out: it costs the same without a guard."""
    name = "npu_fused_infer_attention_score"
    parameters = (
        "Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None, Tensor? block_table=None,"
        " SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, int num_heads=1, float scale=1.0,"
        " str input_layout='BSH', int num_key_value_heads=0, int sparse_mode=0, int block_size=0"
    )
    library.define(f"{name}({parameters}) -> ()")
    library.define(f"{name}.out({parameters}, Tensor(a!)[] out) -> ()")
    operator = getattr(torch.ops.npu, name)
    operator._op = lambda **_: None
    return operator


def decode(query, key, value, mask, table, query_ends, key_lengths, kernel=npu_fused_infer_attention_score):
    kernel(
        query=query,
        key=key,
        value=value,
        atten_mask=mask,
        block_table=table,
        input_layout="TND",
        block_size=BLOCK,
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=key_lengths,
        num_key_value_heads=KEY_HEADS,
        num_heads=HEADS,
        scale=WIDTH**-0.5,
        sparse_mode=3,
    )


def timed(jobs, rounds=600):
    """The microseconds a call of each job, in each of the interleaved rounds."""
    times = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, (function, calls) in jobs.items():
            start = time.perf_counter_ns()
            for arguments in calls:
                function(*arguments)
            times[name].append((time.perf_counter_ns() - start) / len(calls) / 1000)
    return times


def ratio(times, others):
    """The median over rounds, which other load on the machine moves far less than a ratio of least times."""
    return statistics.median(a / b for a, b in zip(times, others, strict=True))


def main():
    torch.manual_seed(0)
    _setup_privateuseone_for_python_backend()
    sys.modules["torch_npu"] = torch_npu = types.ModuleType("torch_npu")
    torch_npu.npu_fused_infer_attention_score = npu_fused_infer_attention_score
    peer, small, large = "jaxtyping + beartype, three shapes", "256 requests", "2,560 requests"
    library = torch.library.Library("npu", "FRAGMENT")
    operator, through_operator = as_operator(library), f"{small}, as an operator"
    calls = {
        small: decodes(256),
        through_operator: ((*arguments, operator) for arguments in decodes(256)),
        large: decodes(2560),
        f"{small}, cache smaller than the table": decodes(256, blocks=256 * COLUMNS * 3 // 4),
        f"{small}, block table read": decodes(256, host_table=True),
        f"{large}, block table read": decodes(2560, host_table=True),
    }
    jobs = {peer: (with_jaxtyping_shapes_only(), list(batches()))}
    jobs |= {name: (decode, list(each)) for name, each in calls.items()}
    with guard():
        decode(*jobs[small][1][0])
        total = counts.snapshot()
        times = timed(jobs)
        importlib.import_module("torch._dynamo")
        later = timed({name: jobs[name] for name in (peer, small, through_operator)})
    assert not counts.snapshot().violated
    print(total.headline(), *total.skips(), sep="\n")
    rows = [(name, each, times[peer]) for name, each in times.items()]
    rows += [(f"{name}, torch._dynamo imported", later[name], later[peer]) for name in (small, through_operator)]
    for name, each, beside in rows:
        print(f"{name:55}{min(each):8.1f} µs a call{ratio(each, beside):8.2f} times jaxtyping + beartype")
    print(f"{small} / jaxtyping + beartype: {ratio(times[small], times[peer]):.2f}")
    print(f"{large} / {small}: {ratio(times[large], times[small]):.1f}")


if __name__ == "__main__":
    main()
