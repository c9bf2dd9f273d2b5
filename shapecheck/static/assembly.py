"""Joins the interpreter to Python's grammar, the models and the contracts, each of which is written in its terms."""

import ast

from shapecheck.static.contracts import bodies, decorated
from shapecheck.static.interpreter import calls, effects, expressions, statements
from shapecheck.static.interpreter.globals import Globals
from shapecheck.static.interpreter.interpreter import Exhausted, Interpreter
from shapecheck.static.interpreter.state import Frame, PathEnded
from shapecheck.static.models import arithmetic, dispatch, indexing, tensors
from shapecheck.static.symbolic import terms
from shapecheck.static.symbolic.definitions import Function, Scope
from shapecheck.static.symbolic.values import ABSENT, Opaque, Value


class FullInterpreter(Interpreter):
    evaluate = expressions.evaluate
    execute = statements.execute
    assign = statements.assign
    call = calls.call
    call_model = dispatch.call_function
    call_method = dispatch.call_method
    operate = arithmetic.operate
    operate_in_place = arithmetic.operate_in_place
    index = indexing.index
    write = indexing.assign
    tensor_attribute = tensors.attribute
    escape = effects.escape
    call_kernel = bodies.call
    call_source = decorated.call
    modelled = dispatch.modelled
    constructed = decorated.check_construction


class FullGlobals(Globals):
    def start(self, module: Function, closure: Scope | None = None) -> Interpreter:
        """An interpreter at the top level of a module."""
        m = FullInterpreter(self)
        m.scope = Frame(module, m.mark(), closure)
        m.frames.append(m.scope)
        return m

    def interpret(self, node: ast.expr, module: Function, closure: Scope | None) -> Value:
        m = self.start(module, closure)
        m.silent, m.limit = True, 3000
        try:
            value = m.evaluate(node if hasattr(node, "lineno") else ast.fix_missing_locations(node))
        except (PathEnded, Exhausted):
            return Opaque(ast.unparse(node), terms.OUTSIDE)
        self.shared.update((key, held) for key, held in m.memory.items() if held is not ABSENT)
        return value
