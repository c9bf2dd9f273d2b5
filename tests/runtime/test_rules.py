from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor, zeros
from torch._subclasses import FakeTensorMode

from shapecheck import ContractError, ContractViolation, capturing, contract
from tests.helpers import accepts, broken, refused

LIMIT = 8
H = 1000


@contract("Tk == seq_lens[-1]", "H % Hk == 0", ensures=["result.dtype == q.dtype"])
def attend(
    q: Float[Tensor, "T H D"], k: Float[Tensor, "Tk Hk D"], seq_lens: list[int], cast=False
) -> Float[Tensor, "T H D"]:
    return q.half() if cast else q


def test_a_finding_names_the_rule_the_numbers_and_the_line():
    with pytest.raises(TypeError) as caught:
        attend(zeros(5, 4, 2), zeros(8, 2, 2), [2, 5])
    assert isinstance(caught.value, ContractViolation)
    [finding] = caught.value.findings
    assert (finding.rule, finding.level, finding.parameters) == ("Tk == seq_lens[-1]", "error", ("k", "seq_lens"))
    assert finding.message == "Tk is 8 (axis 0 of k), but seq_lens ends at 5"
    assert f"test_rules.py:{caught.tb.tb_lineno}, calling tests.runtime.test_rules.attend" in str(caught.value)
    assert "k = float32[8, 2, 2]   seq_lens = [2, 5]" in str(caught.value)


def test_every_broken_rule_is_reported():
    findings = refused(attend, zeros(5, 4, 2), zeros(8, 3, 2), [5])
    assert findings[1].message == "H is 4 (axis 1 of q), not a multiple of Hk = 3 (axis 1 of k)"
    assert findings[1].parameters == ("q", "k")


def test_a_rule_that_raises_is_violated():
    findings = refused(attend, zeros(5, 4, 2), zeros(5, 0, 2), [])
    assert "IndexError" in findings[0].message
    assert "ZeroDivisionError" in findings[1].message


def test_ensures_sees_the_result():
    [finding] = refused(attend, zeros(5, 4, 2), zeros(5, 2, 2), [5], cast=True)
    assert finding.message == "result.dtype is float16, but q.dtype is float32"


def test_ensures_uses_the_sizes_from_before_the_call():
    @contract(ensures=["result == n"])
    def grow(x: Float[Tensor, "n"], answer):
        x.resize_(9)
        return answer

    assert accepts(grow, zeros(2), 2)
    assert not accepts(grow, zeros(2), 9)


def test_a_name_is_a_parameter_else_an_axis_else_a_global(monkeypatch):
    @contract("H <= LIMIT", "len(x) == 2", "all(H > 0 for H in [1]) and H > 1")
    def function(x: Float[Tensor, "x H"], len=len, type=None): ...

    assert accepts(function, zeros(2, 8))
    monkeypatch.setitem(globals(), "LIMIT", 4)
    assert broken(function, zeros(2, 8)) == ["H <= LIMIT"]


def test_the_first_bad_item_is_named():
    @contract("all(0 < n <= T for n in lengths)")
    def function(x: Float[Tensor, "T"], lengths: list[int]): ...

    [finding] = refused(function, zeros(4), [1] * 500 + [7, 9])
    assert finding.message == "at index 500 of lengths, n is 7, but T is 4 (axis 0 of x)"
    assert len(str(finding)) < 400


def test_no_message_shows_a_tensors_contents():
    @contract("(x < 0).all()", "x.max() < 0", "check(x)")
    def function(x, check): ...

    text = "".join(map(str, refused(function, torch.arange(1000.0, 3000.0), lambda x: False)))
    assert "1001" not in text
    assert "x.max() is 2999.0" in text


@pytest.mark.parametrize("annotation", [Float[Tensor, "M"] | None, Float[Tensor, "M"] | Float[Tensor, "M M"] | None])
def test_a_rule_about_an_absent_argument_is_skipped(annotation, counts):
    @contract("M == T", "mask is None or M > 1")
    def function(x: Float[Tensor, "T"], mask: annotation = None): ...

    function(zeros(2))
    assert counts().skipped == {("M == T", "no argument binds the axis M"): 1}
    assert counts().held["mask is None or M > 1"] == 1
    assert "M == T" not in counts().held
    assert broken(function, zeros(2), zeros(3)) == ["M == T"]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("Tq > 0", "names 'Tq'.*did you mean 'T'"),
        ("result > 0", "names 'result'"),
        ("T >", "not a Python expression"),
        ("T > 0, T < 9", "can never fail"),
        ("(x := 1)", "':='"),
        ("", "expression in a string"),
        (3, "expression in a string"),
        ("-" * 500 + "T", "nested"),
    ],
)
def test_a_wrong_rule_fails_at_decoration_and_names_the_file(rule, cause):
    with pytest.raises(ContractError, match=rf"test_rules.py:\d+: .*{cause}"):

        @contract(rule)
        def function(x: Float[Tensor, "T"]): ...


@contract("offsets[-1] == T", "offsets.shape[0] > 1")
def packed(x: Float[Tensor, "T"], offsets: Int[Tensor, "_"]): ...


def test_values_on_the_host_are_read():
    assert accepts(packed, zeros(5), torch.tensor([0, 5]))
    assert refused(packed, zeros(8), torch.tensor([0, 5]))[0].message.startswith("offsets ends at 5, but T is 8")


class OnDevice(Tensor):
    is_cpu = False


def test_values_out_of_reach_are_skipped_and_metadata_is_still_checked(counts):
    wrong = torch.tensor([0, 5])
    packed(zeros(8), wrong.to("meta"))
    with FakeTensorMode() as mode:
        packed(zeros(8), mode.from_tensor(wrong))
    with capturing():
        packed(zeros(8), wrong)
        assert broken(packed, zeros(8), wrong[:1]) == ["offsets.shape[0] > 1"]
    packed(zeros(8), wrong.as_subclass(OnDevice))
    assert {reason: n for (_, reason), n in counts().skipped.items()} == {
        "a meta, fake or vmapped tensor has no values": 2,
        "a graph is being captured": 2,
        'a tensor is on a device and values = "host"': 1,
    }
    assert "offsets[-1] == T" not in counts().held
    assert counts().held["offsets.shape[0] > 1"] == 4


def test_values_all_reads_a_device_except_during_capture(monkeypatch):
    monkeypatch.setenv("SHAPECHECK_VALUES", "all")
    wrong = torch.tensor([0, 5]).as_subclass(OnDevice)
    assert not accepts(packed, zeros(8), wrong)
    with capturing():
        assert accepts(packed, zeros(8), wrong)


def test_a_backends_own_capture_is_detected(monkeypatch):
    backend = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    monkeypatch.setattr(torch, "npu", backend, raising=False)
    assert accepts(packed, zeros(8), torch.tensor([0, 5]))


@pytest.mark.parametrize(
    "rule",
    [
        "meta.lengths[0] > 9",
        "int(meta.lengths.max()) > 9",
        "all(n > 9 for n in meta.lengths)",
        "torch.all(meta.lengths > 9)",
        "meta.lengths.tolist() == [9]",
        "9 in meta.lengths",
        "torch.stack(meta.parts).sum() > 9",
        "(meta.lengths if meta else None)[0] > 9",
        "meta.total() > 9",
    ],
)
def test_a_tensor_is_not_read_through_an_object_either(rule, counts):
    @contract(rule)
    def function(meta): ...

    def metadata(lengths):
        return SimpleNamespace(lengths=lengths, parts=[lengths], total=lambda: int(lengths.sum()))

    assert not accepts(function, metadata(torch.tensor([1])))
    assert accepts(function, metadata(torch.tensor([1], device="meta")))
    assert sum(counts().skipped.values()) == 1


def test_numpy_values_are_always_on_the_host():
    @contract("lengths.sum() == T")
    def function(x: Float[Tensor, "T"], lengths: Int[np.ndarray, "_"]): ...

    with capturing():
        assert not accepts(function, zeros(3), np.array([1, 1]))


def test_a_comment_waives_a_rule_for_one_call(counts):
    attend(
        zeros(5, 4, 2),
        zeros(8, 2, 2),  # shapecheck: ignore[Tk == seq_lens[-1]]
        [5],
    )
    assert counts().skipped == {("Tk == seq_lens[-1]", "waived"): 1}
    with pytest.raises(ContractViolation):
        attend(zeros(5, 4, 2), zeros(8, 2, 2), [5])  # shapecheck: ignore[H % Hk == 0]


@pytest.mark.parametrize("rule", ["sum(pair.values()) > 0", "torch.equal(**pair)"])
def test_tensors_in_a_dict_are_not_read_during_capture(rule, counts):
    with capturing():
        contract(rule)(lambda pair: None)({"input": zeros(()), "other": zeros(())})
    assert counts().skipped == {(rule, "a graph is being captured"): 1}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ensures": ["x.ndim == 1 and x.is_contiguous"]}, "x.is_contiguous is a method"),
        ({"ensures": ["not result.any"]}, "result.any is a method"),
        ({"ensures": ["'x.ndim == 1'"]}, "can never fail"),
        ({"ensures": None}, "not None"),
        ({"ensures": ["x.dtype == torch.flaot16"]}, "has no attribute 'flaot16'"),
    ],
)
def test_a_slip_in_a_rule_is_the_contracts_fault(options, cause):
    def function(x: Float[Tensor, "n"]) -> Tensor:
        return x

    assert accepts(contract("x.is_cpu", "x.dtype.is_floating_point")(function), zeros(2))
    with pytest.raises(ContractError, match=cause):
        contract(**options)(function)(zeros(2))


def test_membership_of_a_constant_is_worded():
    findings = refused(contract("0 not in lengths", "5 in lengths")(lambda lengths: None), [2, 0])
    assert [f.message for f in findings] == ["lengths is [2, 0], which contains 0", "lengths is [2, 0], which lacks 5"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("(x >= 0).all()", "x >= 0 is false at index [1, 0], where x is -3"),
        ("(x < limits).all()", "x < limits is false at index [0, 1], where x is 7 and limits is 5"),
        ("all(n < 5 for n in limits)", "at index 0 of limits, n is 9, not below 5"),
    ],
)
def test_a_rule_on_a_tensors_values_gives_the_first_bad_entry(rule, message):
    checked = contract(rule)(lambda x, limits: None)
    assert refused(checked, torch.tensor([[1, 7], [-3, 2]]), torch.tensor([9, 5]))[0].message == message


def test_a_lambda_is_no_rule():
    with pytest.raises(ContractError, match="a rule is a string"):

        @contract(lambda n: n > 0)
        def _(n): ...
