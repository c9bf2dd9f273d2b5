"""`shapecheck check` on the founding bugs' own source, before and after each fix.

python benchmarks/founding.py VLLM_ASCEND VLLM_GAUDI VLLM [--skip-package]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PACKAGE_COMMIT = "182b75ea84"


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


def check(clone, commit, target):
    """The report on a file or package as it was at a commit, and the seconds that the command took."""
    with tempfile.TemporaryDirectory() as folder:
        package = target.partition("/")[0]
        archive = subprocess.run(["git", "-C", clone, "archive", commit, f"{package}/*.py"], capture_output=True)
        if archive.returncode:
            give_up(f"{clone}: cannot extract {package} at {commit}", archive.stderr.decode(errors="replace"))
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        Path(folder, "pyproject.toml").touch()  # Keeps out the settings of any folder above.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SHAPECHECK")}
        command = [sys.executable, "-m", "shapecheck", "check", "--format", "json", target]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if done.returncode not in (0, 1) or not done.stdout:
        give_up(f"{target} at {commit} was not fully checked", done.stderr)
    return json.loads(done.stdout), seconds


def give_up(what, why):
    print(f"{what}\n{why.strip()}", file=sys.stderr)
    raise SystemExit(2)


def is_the_bug(finding, bug):
    functions = [step["function"] for step in (finding, *finding["trace"])]
    return (finding["rule"], finding["level"]) == (bug.rule, bug.level) and bug.function in functions


def measure(bug, clone):
    """Prints the bug's row, and tells whether both commits are as expected."""
    before, seconds_before = check(clone, f"{bug.fix}^", bug.file)
    after, seconds_after = check(clone, bug.fix, bug.file)
    found = any(is_the_bug(finding, bug) for finding in before["findings"])
    stays = any(is_the_bug(finding, bug) for finding in after["findings"])
    at_fix = ("still reported" if stays else "gone") + ("" if stays == bug.stays else " (NOT AS EXPECTED)")
    print(
        f"| {bug.name} | {bug.level} `{bug.rule}` | `{bug.function.rpartition('.')[2]}` "
        f"| {'found' if found else 'NOT FOUND'} | {at_fix} | {seconds_before:.1f}, {seconds_after:.1f} |",
        flush=True,
    )
    return found and stays == bug.stays


def measure_package(clone):
    report, seconds = check(clone, PACKAGE_COMMIT, "vllm_ascend")
    errors = [finding for finding in report["findings"] if finding["level"] == "error"]
    print(f"\nvllm_ascend at {PACKAGE_COMMIT}, in {seconds:.0f} s:")
    for error in errors:
        print(f"{error['path']}:{error['line']}: error[{error['rule']}]: {error['message']}")
    counts = {"errors": len(errors), "warnings": len(report["findings"]) - len(errors), **report["summary"]}
    print(", ".join(f"{name} {count}" for name, count in counts.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vllm_ascend", help="a clone of vllm-project/vllm-ascend")
    parser.add_argument("vllm_gaudi", help="a clone of vllm-project/vllm-gaudi")
    parser.add_argument("vllm", help="a clone of vllm-project/vllm or HabanaAI/vllm-fork")
    parser.add_argument("--skip-package", action="store_true", help="do not check the whole of vllm_ascend")
    arguments = parser.parse_args()
    print("| Bug | Finding | In | Before the fix | At the fix | Seconds |\n|---|---|---|---|---|--:|")
    passed = sum(measure(bug, getattr(arguments, bug.clone)) for bug in BUGS)
    print(f"\n{passed} of {len(BUGS)}", flush=True)
    if not arguments.skip_package:
        measure_package(arguments.vllm_ascend)
    raise SystemExit(passed < len(BUGS))


if __name__ == "__main__":
    main()
