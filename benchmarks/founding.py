"""`shapecheck check` on the founding bugs' own source, before and after each fix.

python benchmarks/founding.py VLLM_ASCEND VLLM_GAUDI VLLM
"""

import argparse
from typing import NamedTuple

from trees import check_at


class Bug(NamedTuple):
    """`function` is where the finding is, or a caller on its trace. `stays` if the fix leaves something to report."""

    name: str
    clone: str
    fix: str
    file: str
    function: str
    rule: str
    level: str
    stays: bool


BUGS = [
    Bug(
        name="vllm-ascend#5397",
        clone="vllm_ascend",
        fix="bc5b7a5fb5",
        file="vllm_ascend/attention/attention_v1.py",
        function="AscendAttentionBackendImpl.forward_fused_infer_attention",
        rule="kv-length-mismatch",
        level="error",
        stays=False,
    ),
    Bug(
        name="vllm#17283",
        clone="vllm",
        fix="cc5befb",
        file="vllm/v1/attention/backends/flash_attn.py",
        function="FlashAttentionMetadataBuilder.build",
        rule="plan-batch-mismatch",
        level="error",
        stays=False,
    ),
    Bug(
        name="vllm-ascend#2901",
        clone="vllm_ascend",
        fix="a7f8ed38ed",
        file="vllm_ascend/torchair/torchair_attention.py",
        function="AscendAttentionTorchairBackendImpl.forward",
        rule="lengths-frozen-in-graph",
        level="warning",
        stays=False,
    ),
    Bug(
        name="vllm-ascend#1551",
        clone="vllm_ascend",
        fix="129a472935",
        file="vllm_ascend/attention/attention.py",
        function="AttentionMaskBuilder.get_splitfuse_attn_mask",
        rule="quadratic-allocation",
        level="warning",
        stays=True,
    ),
    Bug(
        name="vllm-ascend#1551",
        clone="vllm_ascend",
        fix="129a472935",
        file="vllm_ascend/ops/rotary_embedding.py",
        function="native_rope_deepseek_forward",
        rule="rotary-table-too-long",
        level="error",
        stays=False,
    ),
    Bug(
        name="vllm-gaudi#432",
        clone="vllm_gaudi",
        fix="271ce850",
        file="vllm_gaudi/extension/bucketing/linear.py",
        function="LinearBucketingStrategy.get_decode_cfgs",
        rule="bucket-min-above-max",
        level="error",
        stays=True,
    ),
]


def is_the_bug(finding, bug):
    functions = [step["function"] for step in (finding, *finding["trace"])]
    return (finding["rule"], finding["level"]) == (bug.rule, bug.level) and bug.function in functions


def measure(bug, clone):
    """Prints the bug's row, and tells whether both commits are as expected."""
    before, seconds_before = check_at(clone, f"{bug.fix}^", bug.file)
    after, seconds_after = check_at(clone, bug.fix, bug.file)
    found = any(is_the_bug(finding, bug) for finding in before["findings"])
    stays = any(is_the_bug(finding, bug) for finding in after["findings"])
    at_fix = ("still reported" if stays else "gone") + ("" if stays == bug.stays else " (NOT AS EXPECTED)")
    print(
        f"| {bug.name} | {bug.level} `{bug.rule}` | `{bug.function.rpartition('.')[2]}` "
        f"| {'found' if found else 'NOT FOUND'} | {at_fix} | {seconds_before:.1f}, {seconds_after:.1f} |",
        flush=True,
    )
    return found and stays == bug.stays


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vllm_ascend", help="a clone of vllm-project/vllm-ascend")
    parser.add_argument("vllm_gaudi", help="a clone of vllm-project/vllm-gaudi")
    parser.add_argument("vllm", help="a clone of vllm-project/vllm or HabanaAI/vllm-fork")
    arguments = parser.parse_args()
    print("| Bug | Finding | In | Before the fix | At the fix | Seconds |\n|---|---|---|---|---|--:|")
    passed = sum(measure(bug, getattr(arguments, bug.clone)) for bug in BUGS)
    print(f"\n{passed} of {len(BUGS)}", flush=True)
    raise SystemExit(passed < len(BUGS))


if __name__ == "__main__":
    main()
