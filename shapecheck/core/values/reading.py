"""When a rule may look at a tensor's values."""

import contextlib
import gc
import sys
from collections.abc import Iterator, ValuesView
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from shapecheck.core.base.judgement import active, settings_in_force
from shapecheck.core.values.described import Described, is_array, is_ndarray, is_tensor
from shapecheck.core.values.unknown import Unreadable

_NEVER_ARRAYS = frozenset({int, float, bool, str, type(None), list, tuple, dict, SimpleNamespace})
_KEYED: tuple[type, ...] = (dict, type({}.values()))
_GIVEN_DEPTH = 4
DATA_DEPENDENT = "a size or value depends on data that is not there"
_NO_DATA = "a meta, fake or vmapped tensor has no values"
_TORCH_LACKS_DATA = ("meta tensor", "tracing tensor", "vmap: it looks like")
_declared_capture = ContextVar("capturing", default=False)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Say that a graph is being captured, where shapecheck cannot detect it.

    >>> with capturing():
    ...     assert in_capture()
    """
    token = _declared_capture.set(True)
    try:
        yield
    finally:
        _declared_capture.reset(token)


def is_capturing() -> bool:
    judgement = active.get()
    if judgement is not None and judgement.capturing is not None:
        return judgement.capturing
    if _declared_capture.get():
        return True
    torch = sys.modules.get("torch")
    # Asking a backend that has not started would start it, or raise on a CPU build.
    for backend in map(vars(torch).get, ("cuda", "npu")) if torch else ():
        started = getattr(backend, "is_initialized", None)
        if backend and started and started() is True and backend.is_current_stream_capturing() is True:
            return True
    return False


def has_no_data(tensor: Any) -> bool:
    """Meta and fake tensors, and the wrappers that vmap and tracing put around tensors."""
    if tensor.is_meta:
        return True
    torch = sys.modules["torch"]
    return (type(tensor) is not torch.Tensor and is_traced(tensor)) or bool(
        torch._C._functorch.is_batchedtensor(tensor)
    )


def is_traced(tensor: Any) -> bool:
    return bool(sys.modules["torch"]._subclasses.fake_tensor.is_fake(tensor))


def why_unreadable(tensor: Any) -> str | None:
    if has_no_data(tensor):
        return _NO_DATA
    if not tensor.is_cpu and settings_in_force().values == "host":
        return 'a tensor is on a device and values = "host"'
    return "a graph is being captured" if is_capturing() else None


def _is_given(iterator: Any) -> bool:
    """Whether an iterator is the caller's. Only the body of a contract can have made one and given it a name."""
    judgement = active.get()
    level = [*judgement.arguments.values(), *judgement.results] if judgement else [iterator]
    for _ in range(_GIVEN_DEPTH):
        if any(value is iterator for value in level):
            return True
        level = gc.get_referents(*[value for value in level if not callable(value)])
    return False


def read(value: Any, is_new: bool = False) -> Any:
    """The value, for a use that goes beyond a tensor's metadata; `Unreadable` if that is not allowed.

    `is_new` says that the rule has just got it from a call.
    """
    if type(value) in _NEVER_ARRAYS:
        return value
    if isinstance(value, Described):
        return value.contents()
    if is_tensor(value):
        if reason := why_unreadable(value):
            raise Unreadable(reason)
    elif not is_ndarray(value):
        if not is_new and hasattr(type(value), "__next__") and _is_given(value):
            raise Unreadable("an argument is an iterator, which the rule would use up")
        return value
    if (judgement := active.get()) is not None:
        judgement.read.add(id(value))
    return value


def read_all(value: Any, is_new: bool = False) -> Any:
    """`read` for an argument of a function that may look inside a list or dict of tensors."""
    if type(value) in (list, tuple) and value and is_array(value[0]):
        return type(value)(map(read, value))
    if type(value) in _KEYED:
        for item in value if isinstance(value, ValuesView) else value.values():
            read(item)
    return read(value, is_new)


def skip_reason(error: BaseException) -> str | None:
    """Why a rule that raised is skipped; None if it counts as violated."""
    if isinstance(error, Unreadable):
        return str(error)
    # A method or property that the rule calls may read a tensor out of our sight.
    if "DataDependent" in type(error).__name__:
        return DATA_DEPENDENT
    return _NO_DATA if any(words in str(error).lower() for words in _TORCH_LACKS_DATA) else None
