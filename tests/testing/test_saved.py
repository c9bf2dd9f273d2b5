import json

import pytest

from shapecheck.testing import case_arguments


def test_an_enumeration_of_the_projects_contracts_is_found(project):
    project.configure('contracts = ["own_modes"]')
    project.write("own_modes.py", "import enum\nclass Mode(enum.Enum): FAST = 7")
    call = {"op": "own_modes.run", "kwargs": {"mode": {"enum": "own_modes.Mode", "name": "FAST"}}}
    path = project.write("case.json", json.dumps({"format": 1, "calls": [call]}))
    assert case_arguments(path)["mode"].value == 7
    with pytest.raises(ValueError, match=r"case\.json: it has 1 call, so there is no call 3"):
        case_arguments(path, call=3)
