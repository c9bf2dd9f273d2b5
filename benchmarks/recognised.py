"""The share of the calls of attention kernels in a folder to which `check` applies a contract.

python benchmarks/recognised.py FOLDER...

Calls are counted by the callee's name in the syntax tree, without the checker's help. Triton's kernels, the backends
for other vendors than NVIDIA, and calls of a function that the same file defines are left out.
"""

import ast
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from shapecheck.static import run

KERNEL = re.compile(
    r"_?(flash_attn_(varlen_func|with_kvcache|func)\w*|flash_mla_\w*(kvcache|fwd)\w*|get_(scheduler|mla)_metadata\w*"
    r"|reshape_and_cache\w*|concat_and_cache\w*|merge_(attn_)?states?(_v2)?|\w*cutlass_mla_decode|xqa_\w+|cudnn_batch_\w+"
    r"|trtllm_(batch|ragged|fmha)_\w+|scaled_dot_product_attention|flex_attention\w*|fast_decode_plan|fp8_\w*mqa_logits)"
)
WRAPPER_CALL = re.compile(r".*wrapper\w*(\[.*\])?\.(plan|run|begin_forward|forward|forward_return_lse)", re.I)
LEFT_OUT = re.compile(r"triton|rocm|aiter|hip|amd|wave|xpu|intel|cpu|ascend|npu|musa")


def kernel_calls(file):
    tree = ast.parse(file.read_bytes())
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    homes = defaultdict(list)
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
        for alias in node.names:
            homes[alias.asname or alias.name].append(node.module or "")
    own |= {name for name, modules in homes.items() if all(map(LEFT_OUT.search, modules))}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = (text := ast.unparse(call.func)).rpartition(".")[2]
        if WRAPPER_CALL.fullmatch(text):
            yield call, f"a wrapper's {name}"
        elif KERNEL.fullmatch(name) and name not in own and not LEFT_OUT.search(name):
            yield call, name


for folder in (Path(name).resolve() for name in sys.argv[1:]):
    files = [file for file in sorted(folder.rglob("*.py")) if not LEFT_OUT.search(str(file.relative_to(folder)))]
    calls = {(file, call.lineno, call.col_offset): name for file in files for call, name in kernel_calls(file)}
    results = run.check(sorted({file for file, *_ in calls}), None)
    seen = {(site.path, site.line, site.column) for site in results.calls}
    missed = {place: name for place, name in calls.items() if place not in seen}
    print(f"{folder}: {len(calls) - len(missed)} of {len(calls)}, {1 - len(missed) / len(calls):.0%}")
    for name, count in Counter(missed.values()).most_common():
        places = [f"{file.name}:{line}" for (file, line, _), other in missed.items() if other == name]
        print(f"  {count} missed: {name}, at {' '.join(places[:8])}")
