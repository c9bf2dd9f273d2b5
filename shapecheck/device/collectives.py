"""torch.distributed on the pretend device. Ranks compare each call before they exchange its data.

gloo would not do: its threads do not survive a fork, and ranks that disagree make it hang or abort.
"""

import functools
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from shapecheck.core.base.findings import Finding
from shapecheck.core.base.judgement import Judgement, captured_at, place_of
from shapecheck.device import graphs, state
from shapecheck.device.meetings import Call, Meetings, Stuck
from shapecheck.device.rules import COLLECTIVE
from shapecheck.extend import Patches
from shapecheck.runtime.enforce import enforce

__tracebackhide__ = True

_BACKEND = "pretend"
_PASSING_ON = re.compile(r"/distributed/|/typing_extensions\.py$")
_OURS = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))
_REDUCERS: dict[str, Callable[[Tensor], Tensor]] = {
    "SUM": lambda parts: parts.sum(0),
    "AVG": lambda parts: parts.mean(0),
    "PRODUCT": lambda parts: parts.prod(0),
    "MIN": lambda parts: parts.amin(0),
    "MAX": lambda parts: parts.amax(0),
}


class Abandoned(BaseException):
    """This rank cannot go on, and the cause has been reported."""


# The last takes a call to the other ranks. A single rank meets itself.
routes: list[Callable[[Call], Any]] = [lambda call: Meetings(1).arrive(0, call)[0]]


class _Part(NamedTuple):
    """`key` is what ranks must agree on. Tensors travel as bytes, since torch would pickle them as shared memory."""

    text: str
    key: tuple[Any, ...]
    data: list[bytes]
    wanted: list[int]


def _bytes(tensor: Tensor) -> bytes:
    return bytes(tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8).numpy())


def _like(tensor: Tensor, data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape) if data else tensor


def _text(name: str, tensor: Tensor) -> str:
    frames = (frame for frame, _ in traceback.walk_stack(captured_at.get() or sys._getframe()))
    theirs = (frame for frame in frames if not frame.f_code.co_filename.startswith(_OURS))
    caller = next((frame for frame in theirs if not _PASSING_ON.search(frame.f_code.co_filename)), sys._getframe())
    return f"{name} of {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} at {place_of(caller)}"


def _fail(why: str) -> NoReturn:
    if why:
        judgement = Judgement("", {}, sys._getframe(), {})
        message = f"{why}; {COLLECTIVE.reason}"
        judgement.violate(COLLECTIVE, lambda: Finding(COLLECTIVE.name, "error", message, (), hint=COLLECTIVE.hint))
        enforce(judgement, can_replay=False)
    raise Abandoned


def _post(call: Call) -> Any:
    answer = routes[-1](call)
    return _fail(answer.why) if isinstance(answer, Stuck) else answer


class _Work(dist.Work):
    """What is left to do when the caller waits."""

    def __init__(self, rest: Callable[[], Any] = lambda: None) -> None:
        super().__init__()
        self._rest = functools.cache(rest)

    def wait(self, timeout: Any = None) -> bool:
        self._rest()
        return True


def _step(run: Callable[[], Any], tensor: Tensor) -> _Work:
    """A graph captures a collective of device tensors as one step."""

    def step() -> None:
        with graphs.unrecorded(), state.unplaced(), torch.inference_mode():
            run()

    step()
    if state.on_device(tensor):
        graphs.record(step)
    return _Work()


def _reduced(parts: list[Tensor], options: Any) -> Tensor:
    name = next(name for name in _REDUCERS if options.reduceOp == getattr(dist.ReduceOp, name))
    return _REDUCERS[name](torch.stack(parts))


_ProcessGroup: Any = dist.ProcessGroup  # Its stubs have overloads that torch never calls on a subclass.


class Group(_ProcessGroup):  # type: ignore[misc]
    def __init__(self, options: Any, _: Any = None) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._id = str(options.group_id), tuple(options.global_ranks_in_group or range(options.group_size))

    @property
    def group_name(self) -> Any:
        return self._id[0]

    def getBackendName(self) -> str:
        return _BACKEND

    def _get_backend(self, device: Any) -> Any:
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        return self._id[0]

    def _meet(self, name: str, tensor: Tensor, sent: Sequence[Tensor], wanted: Sequence[Tensor] = ()) -> list[_Part]:
        """With `wanted`, each rank has its own piece for each other. An axis of size 1 is no disagreement."""
        text, ranks = _text(name, tensor), self._id[1]
        key = (name, str(tensor.dtype), *(() if wanted else tensor.squeeze().shape))
        parts: list[_Part] = _post(
            Call(self._id, text, _Part(text, key, list(map(_bytes, sent)), [each.nbytes for each in wanted]))
        )
        for a, one in enumerate(parts):
            for b, other in enumerate(parts):
                if one.key != other.key or (wanted and len(one.data[b]) != other.wanted[a]):
                    why = f"rank {ranks[a]} is in {one.text}, but rank {ranks[b]} is in {other.text}"
                    if one.key == other.key:
                        sizes = len(one.data[b]) // tensor.itemsize, other.wanted[a] // tensor.itemsize
                        why = f"rank {ranks[a]} sends {sizes[0]} values to rank {ranks[b]}, which expects {sizes[1]}"
                    _fail(why * (a == self.rank()))
        return parts

    def _gathered(self, name: str, tensor: Tensor) -> list[Tensor]:
        return [_like(tensor, part.data[0]) for part in self._meet(name, tensor, [tensor])]

    def _exchanged(self, name: str, tensor: Tensor, sent: Sequence[Tensor], wanted: Sequence[Tensor]) -> list[Tensor]:
        if not len(sent) == len(wanted) == self.size():
            raise RuntimeError(f"{name} has {len(sent)} and {len(wanted)} pieces for {self.size()} ranks")
        parts = self._meet(name, tensor, sent, wanted)
        return [_like(each, part.data[self.rank()]) for each, part in zip(wanted, parts, strict=True)]

    def _pieces(self, whole: Tensor, piece: Tensor) -> list[Tensor]:
        if whole.numel() != piece.numel() * self.size() or whole.dtype != piece.dtype:
            raise RuntimeError(
                f"{whole.dtype}{list(whole.shape)} is not {self.size()} times {piece.dtype}{list(piece.shape)}"
            )
        return list(whole.reshape(self.size(), *piece.shape))

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        (tensor,) = tensors
        return _step(lambda: tensor.copy_(_reduced(self._gathered("all_reduce", tensor), opts)), tensor)

    def barrier(self, opts: Any = None) -> Any:
        return _step(lambda: self._gathered("barrier", torch.empty(0)), torch.empty(0))

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:
        (tensor,), root = tensors, opts.rootRank
        return _step(lambda: tensor.copy_(self._gathered(f"broadcast from {root}", tensor)[root]), tensor)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        """Here the ranks may differ in size."""
        (tensor,), (pieces,) = inputs, outputs
        return _step(
            lambda: _fill(pieces, self._exchanged("all_gather", tensor, [tensor] * self.size(), pieces)), tensor
        )

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        (tensor,), name = inputs, f"gather to {opts.rootRank}"
        return _step(lambda: _fill(outputs[0] if outputs else [], self._gathered(name, tensor)), tensor)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        def run() -> None:
            self._pieces(output, tensor)
            output.copy_(torch.stack(self._gathered("all_gather", tensor)).view(output.shape))

        return _step(run, tensor)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        def run() -> None:
            whole = _reduced(self._gathered("reduce_scatter", tensor), opts).to(tensor.dtype)
            output.copy_(self._pieces(whole, output)[self.rank()])

        return _step(run, tensor)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return _step(lambda: _fill(outputs, self._exchanged("all_to_all", inputs[0], inputs, outputs)), inputs[0])

    def all_to_all_single(self, output: Tensor, tensor: Tensor, wanted: Any, sent: Any, opts: Any = None) -> Any:
        def split(whole: Tensor, sizes: Any) -> Sequence[Tensor]:
            return whole.split_with_sizes(list(map(int, sizes)) or [len(whole) // self.size()] * self.size())

        return self.alltoall(split(output, wanted), split(tensor, sent))

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:
        """It does not wait for the receiver."""
        (tensor,) = tensors

        def run() -> None:
            part = _Part(text := _text("send", tensor), (str(tensor.dtype), tensor.numel()), [_bytes(tensor)], [])
            _post(Call(self._id, text, part, self._id[1][dstRank]))

        return _step(run, tensor)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:
        (tensor,), peer = tensors, self._id[1][srcRank]

        def run() -> None:
            part: _Part = _post(Call(self._id, text := _text("recv", tensor), None, peer))
            if part.key != (str(tensor.dtype), tensor.numel()):
                _fail(f"rank {peer} is in {part.text}, but rank {dist.get_rank()} is in {text}")
            tensor.copy_(_like(tensor, part.data[0]))

        return _Work(lambda: _step(run, tensor))

    # The names that torch used before 2.13.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single


def _fill(buffers: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for buffer, value in zip(buffers, values, strict=False):
        buffer.copy_(value)


def provide(patches: Patches) -> None:
    """Every backend is this one, and no rank opens a port."""
    dist.Backend.register_backend(_BACKEND, Group, extended_api=True, devices=["cpu"])
    start = dist.init_process_group
    new_group: Any = dist.new_group

    def start_here(backend: Any = None, init_method: Any = None, *, world_size: int, rank: int, **_: Any) -> None:
        start(_BACKEND, world_size=world_size, rank=rank, store=dist.HashStore())  # type: ignore[attr-defined]

    def barrier(group: Any = None, *args: Any, **options: Any) -> Any:
        """torch's own asks for the real device."""
        group = group or dist.group.WORLD
        return group.barrier()

    patches.attribute(dist, "barrier", barrier)
    patches.attribute(dist, "init_process_group", start_here)
    patches.attribute(dist, "new_group", lambda ranks=None, *args, **options: new_group(ranks, backend=_BACKEND))
