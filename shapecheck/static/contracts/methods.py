"""The calls that an object remembers, such as a wrapper's plan. They are kept among its attributes."""

from shapecheck.static.interpreter import objects
from shapecheck.static.interpreter.interpreter import Interpreter
from shapecheck.static.symbolic.values import ABSENT, Opaque, Origin, Value, earlier_call


def remember(m: Interpreter, owner: Value, call: Origin) -> None:
    """The first call is known only of an object that was made in view."""
    if isinstance(owner, Opaque) and owner.instance_of and not owner.is_shared:
        is_new = (
            call.name.endswith(".__init__") or earlier_call(f"{call.name.rpartition('.')[0]}.__init__") in owner.written
        )
        if is_new and m.get((owner, earlier_call(call.name))) is ABSENT:
            objects.set_attribute(m, owner, earlier_call(call.name, first=True), call)
        objects.set_attribute(m, owner, earlier_call(call.name), call)
