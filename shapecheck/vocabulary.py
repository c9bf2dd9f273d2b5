"""The helpers that contracts are written with, on real, described and symbolic values.

`distinct` has no symbolic meaning, so rules that need it are undecided in source.

>>> @contract_for("acme.fill")
... def fill(x: Float[Array, "rows width"]):
...     require(x.numel() * itemsize(x) <= (memory_budget() or 2**30), MEMORY_BUDGET)
"""

import bisect
import functools
import itertools
import operator
import struct
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from shapecheck.core.base import settings, versions
from shapecheck.core.base.errors import ContractError, suggestion
from shapecheck.core.base.judgement import NO_ACCELERATOR, active, captured_at, settings_in_force
from shapecheck.core.base.rules import MEMORY_BUDGET
from shapecheck.core.contracts import registry
from shapecheck.core.contracts.requiring import Stop
from shapecheck.core.values.described import NO_VALUES, Described, is_array, is_tensor
from shapecheck.core.values.dtypes import ALIASES, ITEMSIZE, dtype_name, dtype_named, holds_integers, known_names
from shapecheck.core.values.helpers import Broken, Helper, helper_of
from shapecheck.core.values.method_calls import Remembered, call_on
from shapecheck.core.values.plans import origin_of
from shapecheck.core.values.reading import is_capturing, read
from shapecheck.core.values.unknown import Unknown, Unreadable

# The array type for annotations in a module that does not import torch: `Int32[Array, "B"]`.
Array = Any


def _version(name: str) -> str | None:
    judgement = active.get()
    if judgement is not None and name not in judgement.packages:
        judgement.packages |= {name}
    return (judgement.settings if judgement else settings.current()).versions.get(name) or versions.installed(name)


def _values(array: Any) -> Any:
    if not isinstance(array, Described):
        return read(array)
    if array.values is None:
        raise Unreadable(NO_VALUES)
    if isinstance(array.values, Unknown):
        raise Unreadable(array.values._reason)
    return array.values


def _is_several(value: Any) -> bool:
    """Tells a sequence or a tensor of integers from one integer, in any form."""
    return isinstance(value, Sequence) or bool(getattr(value, "ndim", 0))


@functools.lru_cache(maxsize=1024)
def _unsigned(count: int) -> struct.Struct:
    return struct.Struct(f"{count}Q")


def _all_unsigned(values: Sequence[int]) -> bool:
    """Packing refuses a negative number, in under half the time that `min` takes to find one."""
    try:
        _unsigned(len(values)).pack(*values)
    except (struct.error, TypeError):
        return False
    return True


@Helper("{0} is {value}")
def dtype(value: Any) -> str:
    """The name of a dtype, or of a tensor's.

    >>> assert dtype(torch.zeros(2).half()) == "float16"
    """
    if type(value) is not str:
        try:
            return known_names[value.dtype]
        except (AttributeError, KeyError, TypeError):
            pass
    name = dtype_name(getattr(value, "dtype", value))
    return ALIASES.get(name, name) if type(value) is str else name


@Helper("{0} has {value}-byte items")
def itemsize(value: Any) -> int:
    """Bytes per element of a tensor, a dtype or a dtype's name.

    >>> assert itemsize("bfloat16") == 2
    """
    return ITEMSIZE[dtype(value)]


@Helper()
def contiguous(array: Any) -> bool | Broken:
    """Whether a tensor or an array is contiguous.

    >>> assert not contiguous(torch.zeros(2, 3).T)
    """
    is_torchs = hasattr(array, "is_contiguous")
    if array.is_contiguous() if is_torchs else array.flags.c_contiguous:
        return True
    if not getattr(type(array), "has_known_strides", True):
        return Broken(f"{{0}} has shape {list(array.shape)} and is not contiguous")
    strides = array.stride() if is_torchs else (step // array.itemsize for step in array.strides)
    return Broken(f"{{0}} has shape {list(array.shape)} and strides {list(strides)}")


@Helper(same=True)
def integer(value: Any) -> int:
    """An integer that may be given as a NumPy scalar or a 0-d tensor.

    >>> assert integer(torch.tensor(3)) == 3
    """
    return int(_values(value)) if is_array(value) else value


@Helper()
def is_lengths(value: Any) -> bool | Broken:
    """Whether this is a list, tuple, 1-D tensor or 1-D array of integers.

    >>> assert is_lengths([2, 5]) and not is_lengths([2.5])
    """
    if isinstance(value, (list, tuple, range)):
        try:
            operator.index(sum(value))
        except TypeError:
            return Broken("{0} holds more than integers")
        return True
    if is_array(value) and value.ndim == 1 and holds_integers(value.dtype):
        return True
    return Broken("{0} is not a flat sequence of integers")


@Helper(same=True)
def lengths(value: Any) -> list[int]:
    """A sequence or tensor of integers as a list. If it cannot be read, only `len` of it works.

    >>> assert lengths(torch.tensor([2, 5])) == [2, 5]
    """
    if type(value) is list:
        return value
    if isinstance(value, Unknown):
        return value  # type: ignore[return-value]
    try:
        found = _values(value)
    except Unreadable as reason:
        return Unknown(reason, len(value))  # type: ignore[return-value]
    return found.tolist() if hasattr(found, "tolist") else list(found)


@Helper()
def differences(offsets: Sequence[int], start: int | None = None) -> list[int]:
    """The length of each request, from cumulative lengths. Give `start=0` if they lack a leading zero.

    >>> assert differences([0, 2, 5]) == differences([2, 5], start=0) == [2, 3]
    """
    found: Any = lengths(offsets)
    if isinstance(found, Unknown):
        return Unknown(found._reason, max(len(found) - (start is None), 0))  # type: ignore[return-value]
    ends = found if start is None else [start, *found]
    return list(map(operator.sub, ends[1:], ends))


@Helper()
def non_decreasing(values: Sequence[int]) -> bool | Broken:
    """Like each condition on a sequence, it names the first bad index in a message.

    >>> assert non_decreasing([2, 2, 5]) and not non_decreasing([5, 2])
    """
    if sorted(values := lengths(values)) == values:
        return True
    at = next(at for at in range(1, len(values)) if values[at] < values[at - 1])
    return Broken(f"{{0}} falls from {values[at - 1]} to {values[at]} at index {at}")


@Helper()
def each_at_least(values: Sequence[int], low: int) -> bool | Broken:
    """Whether no value is below `low`.

    >>> assert each_at_least([0, 3], 0) and not each_at_least([0, 3], 1)
    """
    values, low = lengths(values), low if type(low) is int else integer(low)
    if not values or (low == 0 and _all_unsigned(values)) or min(values) >= low:
        return True
    at = next(at for at, value in enumerate(values) if value < low)
    return Broken(f"{{0}} has {values[at]} at index {at}, below {low}")


@Helper()
def each_at_most(values: Sequence[int], high: int | Sequence[int]) -> bool | Broken:
    """`high` is one bound for all, or a sequence with a bound for each.

    >>> assert each_at_most([2, 5], 5) and not each_at_most([2, 5], [1, 9])
    """
    values = lengths(values)
    if type(high) is not int:
        high = lengths(high) if _is_several(high) else integer(high)
    if not isinstance(high, list) and (not values or max(values) <= high):
        return True
    if isinstance(high, list) and all(map(operator.le, values, high)):
        return True
    bounds: Any = high if isinstance(high, list) else itertools.repeat(high)
    for at, (value, bound) in enumerate(zip(values, bounds, strict=False)):
        if value > bound:
            return Broken(f"{{0}} has {value} at index {at}, but {{1}} allows {bound}")
    return True


@Helper()
def each_between(values: Sequence[int], low: int, high: int, where: Sequence[int] | None = None) -> bool | Broken:
    """Both bounds are allowed. With `where`, only the values beside its non-zero entries count.

    >>> assert each_between([0, 16], 1, 16, where=[0, 2])
    """
    values, low, high = lengths(values), integer(low), integer(high)
    where = None if where is None else lengths(where)
    counted = values if where is None else list(itertools.compress(values, where))
    if not counted or (low <= min(counted) and max(counted) <= high):
        return True
    at = next(at for at, value in enumerate(values) if not low <= value <= high and (where is None or where[at]))
    return Broken(f"{{0}} has {values[at]} at index {at}, outside {low} to {high}")


@Helper()
def each_plus(values: Sequence[int], amount: int) -> list[int]:
    """The values, with `amount` added to each.

    >>> assert each_plus([2, 5], 1) == [3, 6]
    """
    return list(map(operator.add, lengths(values), itertools.repeat(integer(amount))))


@Helper()
def distinct(values: Sequence[int]) -> bool | Broken:
    """Whether no value comes twice. Negative ones, which mark padding, may.

    >>> assert distinct([4, -1, -1]) and not distinct([4, 4])
    """
    ordered = sorted(values := lengths(values))
    used = ordered[bisect.bisect_left(ordered, 0) :]
    twice = next(itertools.compress(used, map(operator.eq, used, used[1:])), None)
    if twice is None:
        return True
    at = values.index(twice)
    return Broken(f"{{0}} has {twice} at index {at} and at index {values.index(twice, at + 1)}")


@Helper()
def same_values(left: Sequence[int], right: Sequence[int]) -> bool | Broken:
    """Whether two sequences hold the same integers.

    >>> assert same_values([2, 5], torch.tensor([2, 5]))
    """
    if len(left) != len(right):
        return Broken(f"{{0}} has {len(left)} entries, but {{1}} has {len(right)}")
    if (left := lengths(left)) == (right := lengths(right)):
        return True
    at = next(at for at in range(len(left)) if left[at] != right[at])
    return Broken(f"{{0}} has {left[at]} at index {at}, but {{1}} has {right[at]}")


@Helper("{0} needs {value} blocks")
def blocks_needed(key_lengths: Sequence[int], block_size: int) -> int:
    """The blocks that these requests fill, if they share none.

    >>> assert blocks_needed([1, 129], 128) == 3
    """
    return -sum([length // -block_size for length in lengths(key_lengths)])


@Helper()
def blocks_in_range(table: Any, key_lengths: int | Sequence[int], block_size: int, blocks: int) -> bool | Broken:
    """Whether every entry of a block table that the lengths reach names one of `blocks` blocks.

    `key_lengths` is one length for all rows, or a list with a length for each.

    >>> assert blocks_in_range(torch.tensor([[3, 99]]), [128], block_size=128, blocks=4)
    """
    found = _values(table)
    import numpy as np

    entries = found.detach().cpu().numpy() if is_tensor(found) else np.asarray(found).reshape(table.shape)
    by_row = list(lengths(key_lengths)) if _is_several(key_lengths) else [integer(key_lengths)] * len(entries)
    if entries.size and entries.min() >= 0 and entries.max() < blocks:
        return True
    reach = np.asarray(by_row, dtype=np.int64)[: len(entries), None]
    entries = entries[: len(reach)]
    wrong = (np.arange(entries.shape[1]) * block_size < reach) & ((entries < 0) | (entries >= blocks))
    if not wrong.any():
        return True
    row, column = np.argwhere(wrong)[0]
    return Broken(f"{{0}}[{row}, {column}] is {entries[row, column]}, but the cache has {blocks} blocks")


def _is_on_host(array: Any) -> bool:
    if isinstance(array, Described):
        return array.is_cpu
    if not is_tensor(array):
        return True
    if array.is_meta:
        raise Unreadable("a meta tensor is on no device")
    if not array.is_cpu:
        return False
    judgement = active.get()
    given = judgement.arguments.values() if judgement else ()
    if not any(is_tensor(other) and not other.is_cpu and not other.is_meta for other in given):
        raise Unreadable(NO_ACCELERATOR)
    return True


@Helper()
def on_host(array: Any) -> bool | Broken:
    """Skipped when no tensor of the call is on an accelerator, as is `on_device`.

    >>> assert on_host(numpy.zeros(2))
    """
    return _is_on_host(array) or Broken("{0} is on the device")


@Helper()
def on_device(*arrays: Any) -> bool | Broken:
    """Whether each of these that is not None is on the accelerator.

    >>> assert on_device(None) and not on_device(numpy.zeros(2))
    """
    for at, array in enumerate(arrays):
        if array is not None and _is_on_host(array):
            return Broken(f"{{{at}}} is on the host")
    return True


@Helper()
def in_capture() -> bool:
    """Whether the call is being recorded into a graph.

    >>> assert not in_capture()
    """
    return is_capturing()


@Helper()
def in_replay() -> bool:
    """Whether a graph repeats the call, with the numbers that it captured.

    >>> assert not in_replay()
    """
    return captured_at.get() is not None


@Helper()
def version_in(package: str, specifier: str) -> bool:
    """Whether the package is known to be in a range such as `">=0.10.1,<0.17"`. False if unknown.

    >>> assert version_in("torch", ">=2") and not version_in("acme", ">=0")
    """
    version = _version(versions.canonical(package))
    return version is not None and versions.satisfies(version, specifier)


@Helper("the chip is {value}")
def chip() -> str | None:
    """`"A2"`, `"A3"`, `"310P"` or `"950"` if the `versions` setting names a chip.

    >>> has_nz_caches = chip() == "310P"
    """
    return _version("chip")


@Helper("the budget is {value} bytes")
def memory_budget() -> int | None:
    """The `memory-budget` setting in bytes, or None.

    >>> limit = memory_budget() or 2**30
    """
    return settings_in_force().memory_budget


@Helper()
def not_covered(reason: str) -> NoReturn:
    """Leave the contract for a kind of call that it does not know. The rules after this count as skipped.

    >>> @contract_for("acme.attend")
    ... def attend(q, layout="TND"):
    ...     if layout != "TND":
    ...         not_covered("only the TND layout has rules")
    """
    raise Stop(reason)


@Helper(plain=False)
def tensor(shape: Sequence[Any], element_type: Any) -> Any:
    """Describes a result. `element_type` is a dtype or its name.

    >>> assert tensor((5, 64), "float16").shape == (5, 64)
    """
    return Described(shape, dtype_named(element_type) if isinstance(element_type, str) else element_type)


@Helper(plain=False)
def unknown(reason: str) -> Any:
    """Describes a size, or a part of a result, that only the kernel knows. Rules that need it are skipped.

    >>> workspace = tensor([unknown("the kernel chooses its size")], "uint8")
    """
    return Unknown(reason)


@Helper(plain=False)
def plan(sizes: Sequence[int], element_type: Any) -> Any:
    """Describes a 1-D result, with one of these `sizes`, whose origin a later call can ask for.

    >>> assert plan([5], "int32").shape == (5,)
    """
    result = tensor([sizes[0] if len(set(sizes)) == 1 else Unknown("the plan's size is not known")], element_type)
    result.is_plan = True
    return result


@Helper(plain=False)
def remembered(*marks: str) -> Any:
    """The result of a method's contract, if later calls on the same `self` ask about this one with `planned`.

    `marks` name attributes of `self` that each call replaces. Once other code replaces one, the call is forgotten.

    >>> @contract_for("acme.Attention.plan")
    ... def plan_batch(self, rows):
    ...     return remembered("_schedule")
    """
    return Remembered(marks)


@Helper(plain=False)
def planned(holder: Any, planner: str, first: bool = False) -> Any:
    """The arguments, as attributes, of the call of `planner` that returned this plan.

    For an object, those of the latest `remembered` call of the method `planner` on it, or of the first.

    >>> @contract_for("acme.Attention.run")
    ... def run(self, q):
    ...     require(len(q) == planned(self, "acme.Attention.plan").rows, Rule("rows", "q has the planned rows"))
    """
    if not registry.contracts_for(planner):
        raise ContractError(f"planned names {planner}, which has no contract{suggestion(planner, registry.names())}")
    if is_array(holder):
        call, reason = origin_of(holder), "the plan's origin is not known"
    else:
        method = planner.rpartition(".")[2]
        call, reason = (
            call_on(holder, registry.canonical(planner), first),
            f"the {'first' if first else 'latest'} {method} was not seen",
        )
    if call is None or registry.canonical(call.op) != registry.canonical(planner):
        raise Unreadable(reason)
    return SimpleNamespace(**{**registry.contracts_for(planner)[0].defaults, **call.arguments})


__all__ = ["MEMORY_BUDGET", "Array"]
__all__ += [name for name, value in list(globals().items()) if helper_of(value)]
