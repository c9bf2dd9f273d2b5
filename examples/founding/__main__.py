"""`make demo`: each founding bug is refused at the call, and its repair computes the right result."""

import textwrap

import torch

from shapecheck import ContractViolation, guard

from .cpu_engine import reconstruction

NAMES = ["ascend_5397", "vllm_17283", "ascend_2901", "ascend_1551_mask", "ascend_1551_rotary", "gaudi_432"]


def show(name):
    with reconstruction(name) as bug, guard():
        print(f"\n{bug.__doc__}\n")
        try:
            bug.faulty()
        except ContractViolation as violation:
            print(textwrap.indent(str(violation.findings[0]), "    "))
        else:
            raise SystemExit(f"{name}: the faulty code was not refused")
        torch.testing.assert_close(bug.repaired(), bug.expected())
        print("\n    The repaired code is accepted, and its result is right.")


for name in NAMES:
    show(name)
