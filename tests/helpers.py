from pathlib import Path

import pytest
import torch

from shapecheck import ContractViolation

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"


def needs_torch(version):
    """docs/limits.md lists what older releases lack."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


def refused(function, *args, **kwargs):
    """The findings of a call that must be refused."""
    with pytest.raises(ContractViolation) as caught:
        function(*args, **kwargs)
    return caught.value.findings


def broken(function, *args, **kwargs):
    return [finding.rule for finding in refused(function, *args, **kwargs)]


def accepts(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except ContractViolation:
        return False
    return True
