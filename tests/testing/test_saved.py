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


def one_call(project, **given):
    return project.write("case.json", json.dumps({"format": 1, "calls": [{"op": "own.run", "kwargs": given}]}))


def test_a_tensor_keeps_its_offset(project):
    path = one_call(project, x={"tensor": [2], "dtype": "int32", "values": [4, 5], "stride": [2], "offset": 3})
    x = case_arguments(path)["x"]
    assert (x.tolist(), x.stride(), x.storage_offset()) == ([4, 5], (2,), 3)
    assert case_arguments(path, device="meta")["x"].storage_offset() == 3


def test_a_lone_call_has_no_earlier_result(project):
    with pytest.raises(ValueError, match="result_of 0 is not an earlier call"):
        case_arguments(one_call(project, x={"result_of": 0}))
