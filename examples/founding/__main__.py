"""`make demo`: each founding bug is found in its source, then refused at the call. Its repair passes both."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from shapecheck import ContractViolation, guard

from .cpu_engine import reconstruction

RULES = {
    "ascend_5397": "kv-length-mismatch",
    "vllm_17283": "plan-batch-mismatch",
    "ascend_2901": "lengths-frozen-in-graph",
    "ascend_1551_mask": "memory-budget",
    "ascend_1551_rotary": "memory-budget",
    "gaudi_432": "bucket-min-above-max",
}


def check(name, form):
    command = [sys.executable, "-m", "shapecheck", "check", "--format", form, Path(__file__).with_name(f"{name}.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1) or not done.stdout:
        raise SystemExit(f"{name}: the source could not be checked\n{done.stderr}")
    return done.stdout


def in_source(name):
    """The first finding of the bug's rule, as `shapecheck check` prints it."""
    for finding in json.loads(check(name, "json"))["findings"]:
        if not any(step["function"].lower().startswith("faulty") for step in (finding, *finding["trace"])):
            raise SystemExit(f"{name}: {finding['rule']} was reported outside the faulty code")
    for block in check(name, "text").split("\n\n"):
        if block.startswith(f"error[{RULES[name]}]"):
            return block
    raise SystemExit(f"{name}: the bug was not found in source")


def at_run_time(name, bug):
    try:
        bug.faulty()
    except ContractViolation as violation:
        return str(violation.findings[0])
    raise SystemExit(f"{name}: the faulty code was not refused")


def show(name):
    with reconstruction(name) as bug, guard():
        print(f"\n{bug.__doc__}")
        print(f"\n  In source, without running it:\n{textwrap.indent(in_source(name), '    ')}")
        print(f"\n  At run time:\n{textwrap.indent(at_run_time(name, bug), '    ')}")
        torch.testing.assert_close(bug.repaired(), bug.expected())
        print("\n  The repaired code is accepted both ways, and its result is right.")


if __name__ == "__main__":
    for name in RULES:
        show(name)
