"""What the sweep needs of an engine."""

import abc
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

ENGINES: dict[str, "Engine"] = {}


class Refused(Exception):
    """The engine turns a configuration down on purpose. Its scenarios are `unsupported`.

    >>> error = Refused("no graphs with this drafter")
    """


@dataclass(frozen=True)
class Limits:
    """The sizes of one configuration, from which its schedules follow. `budget` is the tokens in one step.

    `tensor`, `pipeline` and `data` are the sizes of each kind of parallelism. Ranks are numbered in that order.
    `context` ranks of a tensor-parallel group share out the keys, so that a block of each makes one for the scheduler.

    >>> assert Limits(block=16, blocks=64, requests=4, budget=48, length=256, captures=(2, 4), drafts=0).budget == 48
    """

    block: int
    blocks: int
    requests: int
    budget: int
    length: int
    captures: tuple[int, ...]
    drafts: int
    dtype: str = "float16"
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    context: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data


@dataclass
class Step:
    """What one step of the scheduler did, by the number of each request.

    `scheduled` has the first position and the count of tokens, and `verified` the drafts among those. `sampled` has the
    new tokens, and `drafts` what is proposed to follow them. `caches` has each layer's cache afterwards, if asked for.

    >>> prefill = Step(scheduled={0: (0, 5)}, sampled={0: [17]})
    """

    scheduled: dict[int, tuple[int, int]]
    verified: dict[int, int] = field(default_factory=dict)
    sampled: dict[int, list[int]] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)
    caches: list[list[Any]] = field(default_factory=list)


class Server(abc.ABC):
    """A started engine. It is forked for each schedule.

    `reached` counts what only the engine can tell: `preemption` and `cascade`. `finished` has, for each request, the
    log-probabilities of some tokens at each new position. `attention` and `drafter` are the functions at which wrong
    tokens and wrong drafts are reported.

    `scores` has the same for each position but the first of a prompt, where a request asks for `prompt_logprobs`. A
    configuration that allows none turns `gives_scores` off.

    If the engine tells them, `routes` has each request's experts by token and layer, and `loads` the tokens that each
    expert of each layer had in the first so many steps.

    >>> assert Server.__abstractmethods__ == {"add", "step", "is_busy"}
    """

    attention: Callable[..., Any]
    drafter: Callable[..., Any]
    keeps_caches, gives_scores = False, True

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.reached = Counter[str]()
        self.routes: dict[int, Any] = {}
        self.loads: dict[int, Any] = {}
        self.scores: dict[int, list[dict[int, float]]] = {}
        self.finished: dict[int, list[tuple[int, dict[int, float]]]] = {}

    @abc.abstractmethod
    def add(self, number: int, prompt: list[int], count: int, sampling: Mapping[str, Any], is_adapted: bool) -> None:
        """Without `sampling` the request is greedy. One that `is_adapted` uses the adapter, if there is one."""

    @abc.abstractmethod
    def step(self) -> None: ...

    @abc.abstractmethod
    def is_busy(self) -> bool: ...


class Engine(abc.ABC):
    """Making an instance makes `--engine NAME` exist.

    `packages` are those whose lines are the engine's, its own first. `source` is always the folder that holds that one.

    >>> assert "start" in Engine.__abstractmethods__
    """

    name: ClassVar[str]
    packages: ClassVar[tuple[str, ...]]
    stand_ins: ClassVar[tuple[str, ...]]
    block_size: ClassVar[int]
    waived_at_start: ClassVar[tuple[str, ...]] = ()
    samplers: ClassVar[tuple[str, ...]] = ()  # The features with which it samples in another way.

    def __init__(self) -> None:
        ENGINES[self.name] = self

    @abc.abstractmethod
    def factors(self, source: Path) -> Sequence[Sequence[str]]:
        """Each is a list of features that exclude each other, the plainest first. That may be the empty string."""

    def families(self, source: Path) -> Sequence[Sequence[Sequence[str]]]:
        """Parts of the factors. The default sweep covers the pairs within each. A choice may join features by `+`."""
        return [self.factors(source)]

    @abc.abstractmethod
    def allows(self, features: Collection[str]) -> bool: ...

    def versions(self, features: Collection[str]) -> Mapping[str, str]:
        """For the setting of that name. The engine is imported once for each answer."""
        return {}

    def can_fork(self, features: Collection[str]) -> bool:
        """False if it has processes of its own, so that each schedule needs a new start."""
        return True

    @abc.abstractmethod
    def prepare(self, source: Path, scratch: Path) -> None:
        """Set the environment up. Raises `ContractError`, with the command that mends it, if something is missing."""

    @abc.abstractmethod
    def load(self) -> None:
        """Import all that configurations share."""

    @abc.abstractmethod
    def start(self, features: Collection[str], limits: Limits, files: Mapping[str, Path]) -> Server:
        """Once in each rank, which has torchrun's variables. `files` may have a `model`, `drafter` and `adapter`."""
