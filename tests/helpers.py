from pathlib import Path

import pytest

from shapecheck import ContractViolation

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"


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
