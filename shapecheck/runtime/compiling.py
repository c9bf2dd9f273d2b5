"""Looks at a call's values while Dynamo traces it, as the compiled graph will not make that call."""

import sys
from types import SimpleNamespace
from typing import Any

from shapecheck.core.base import counts
from shapecheck.core.base.errors import MEANT, ContractViolation
from shapecheck.core.specs.matching import TRACING
from shapecheck.core.values.reading import DATA_DEPENDENT
from shapecheck.core.values.unknown import Unknown, Unreadable
from shapecheck.runtime import tracing

OTHER_SIZES = "the compiled graph also takes other sizes than those checked"

_answers: list[str] = []  # What a step at compile time tells the traced code. Dynamo traces one frame at a time.


def check(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Checks a guarded Python function. Raising makes Dynamo run the call eagerly, unless fullgraph forbids that."""
    from torch._dynamo.comptime import comptime

    comptime(_judge)
    refusal = _take_answer()
    if refusal:
        raise ContractViolation(refusal)


def sized_by_data(*values: Any) -> bool:
    """Whether a traced tensor has a size like that of `x[mask]`, on which Dynamo cannot branch."""
    from torch._dynamo.comptime import comptime

    comptime(_look_at_sizes)
    return _take_answer() != ""


@tracing.at_trace_time
def _take_answer() -> str:
    return _answers.pop() if _answers else ""


def _tracer(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _look_at_sizes(context: Any) -> None:
    torch = sys.modules["torch"]
    pending, kinds = [_tracer(context).symbolic_locals["values"]], torch._dynamo.variables
    while pending:
        variable = pending.pop().realize()
        if isinstance(variable, kinds.TupleVariable):
            pending += variable.items
        elif isinstance(variable, kinds.TensorVariable):
            fake = variable.as_proxy().node.meta["example_value"]
            if torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(fake):
                _answers.append("sized by data")
                return


def _judge(context: Any) -> None:
    tracer = _tracer(context)
    kernel = tracer.symbolic_locals["kernel"].realize().value
    with counts.discarded() as counted:
        try:
            kernel.safely(_judge_examples, kernel, tracer)
        except MEANT as error:
            _answers.append(str(error))
            if not tracer.output.root_tx.one_graph:  # The eager call that follows is the one to count.
                counted.clear()
                kernel.warned.clear()
    for entry, step in counted.items():
        counts.add(entry, step)


def _judge_examples(kernel: Any, tracer: Any) -> None:
    examples = _Examples()
    try:
        args, kwargs = (examples.of(tracer.symbolic_locals[name]) for name in ("args", "kwargs"))
    except Unreadable as reason:
        kernel.skip(str(reason))
        return
    kernel.check(args, kwargs, _as_frame(tracer))
    if examples.vary:
        kernel.skip(OTHER_SIZES)


def _as_frame(tracer: Any) -> Any:
    """The traced calls, with as much of a frame as it takes to name a line and find its waivers."""
    if tracer is None:
        return sys._getframe()
    return SimpleNamespace(
        f_code=tracer.f_code,
        f_globals=tracer.f_globals,
        f_lineno=tracer.lineno,
        f_lasti=tracer.current_instruction.offset or 0,
        f_back=_as_frame(getattr(tracer, "parent", None)),
    )


class _Examples:
    """Turns Dynamo's variables into values with this call's sizes. A rule on a symbolic size would force recompiles."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self._mode = self._torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        self.vary = False

    def of(self, variable: Any) -> Any:
        kinds = self._torch._dynamo.variables
        variable = variable.realize()
        if type(variable) is kinds.TensorVariable:
            return self._tensor(variable.as_proxy().node.meta["example_value"])
        if isinstance(variable, kinds.SymNodeVariable):
            return self._number(variable.sym_num)
        if type(variable) in (kinds.ListVariable, kinds.TupleVariable, kinds.lists.SizeVariable):
            return (list if type(variable) is kinds.ListVariable else tuple)(map(self.of, variable.items))
        if type(variable) is kinds.ConstDictVariable:
            return {self.of(key.vt): self.of(item) for key, item in variable.items.items()}
        return variable.as_python_constant() if variable.is_python_constant() else Unknown(TRACING)

    def _number(self, number: Any) -> Any:
        if isinstance(number, int | float):
            return number
        if number.node.hint is None:
            raise Unreadable(DATA_DEPENDENT)
        self.vary = True
        return number.node.hint

    def _tensor(self, fake: Any) -> Any:
        shape, strides = ([self._number(n) for n in sizes] for sizes in (fake.shape, fake.stride()))
        with self._mode:
            return self._torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
