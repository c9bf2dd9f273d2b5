"""Which requests arrive when. Each schedule follows from a configuration's limits, and aims at one edge of them."""

import dataclasses
import random
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from shapecheck.sweep.configurations import CASCADE_PREFIX, CASCADE_REQUESTS, WINDOW
from shapecheck.sweep.engines import Limits

VOCABULARY = 64
TOP_K = 5
PENALTIES = {"repetition_penalty": 2.0, "frequency_penalty": 1.5, "presence_penalty": 1.0}
_FLAGS = ("repeats", "sampled", "penalised", "scored")
_SPELLING = re.compile(
    r"at(\d+)-in([1-9]\d*)-out([1-9]\d*)(?:-text(\d+))?(?:-shared(\d+))?" + "".join(f"(-{flag})?" for flag in _FLAGS)
)


@dataclass(frozen=True)
class Request:
    """It arrives at step `at`. `text` seeds its prompt, whose first `shared` tokens are the same in all requests.

    One that is `scored` asks for the log-probabilities of its prompt too.
    """

    at: int
    prompt: int
    new: int
    text: int = 0
    shared: int = 0
    repeats: bool = False
    sampled: bool = False
    penalised: bool = False
    scored: bool = False

    def tokens(self) -> list[int]:
        common, own = (random.Random(seed).choices(range(VOCABULARY), k=self.prompt) for seed in ("shared", self.text))
        if self.repeats:  # Every token occurs early, so that there is always an n-gram to match.
            own = (random.Random(self.text).sample(range(VOCABULARY), VOCABULARY) + own[:3] * self.prompt)[
                : self.prompt
            ]
        return common[: self.shared] + own[self.shared :]

    @property
    def is_adapted(self) -> bool:
        return self.text % 3 != 1

    def replica(self, count: int) -> int:
        """Under data parallelism the first has most of the work, and the others sometimes none."""
        return (self.text % 4 == 3) * (1 + self.text // 4 % (count - 1)) if count > 1 else 0

    def sampling(self) -> dict[str, Any]:
        narrowed = {"top_k": TOP_K, "top_p": 0.9} if self.text % 2 else {}
        drawn = {"temperature": 0.8, "seed": self.text, **narrowed} if self.sampled else {}
        return drawn | (PENALTIES if self.penalised else {}) | ({"prompt_logprobs": 1} if self.scored else {})

    def __str__(self) -> str:
        parts = [f"at{self.at}-in{self.prompt}-out{self.new}", f"text{self.text}" * bool(self.text)]
        parts += [f"shared{self.shared}" * bool(self.shared), *(flag * getattr(self, flag) for flag in _FLAGS)]
        return "-".join(filter(None, parts))


@dataclass(frozen=True)
class Schedule:
    """`aim` is what a run must reach to count, as `observing.reached` names it."""

    name: str
    requests: tuple[Request, ...]
    aim: str | None = None

    @property
    def size(self) -> tuple[int, int]:
        return len(self.requests), sum(request.prompt + request.new + request.at for request in self.requests)


def spelt_out(requests: Collection[Request]) -> Schedule:
    return Schedule("_".join(map(str, requests)), tuple(requests))


def parse(name: str, limits: Limits) -> Schedule | None:
    """A random schedule by its seed, or one that is spelt out."""
    if seeded := re.fullmatch(r"random-(\d+)", name):
        return random_schedule(int(seeded[1]), limits)
    requests = []
    for match in map(_SPELLING.fullmatch, name.split("_")):
        if match is None or int(match[2]) + int(match[3]) > limits.length:
            return None
        at, prompt, new, text, shared = (int(number or 0) for number in match.groups()[:5])
        requests.append(Request(at, prompt, new, text, shared, *map(bool, match.groups()[5:])))
    return spelt_out(requests)


def _numbered(name: str, aim: str | None, *requests: Request) -> Schedule:
    return Schedule(name, tuple(dataclasses.replace(each, text=at) for at, each in enumerate(requests)), aim)


def fixed(features: Collection[str], limits: Limits) -> Iterator[Schedule]:
    block, most, length = limits.block * limits.context, limits.requests, limits.length
    yield _numbered("one-token", None, Request(0, 1, 1), Request(3, 1, 3), Request(4, 2, 2))
    # Each size alone, and then a batch of decodes that is one short of a size, after a larger one has left its traces.
    odd = [size + 1 for size in limits.captures]
    alone = [Request(4 * at, prompt, 2) for at, prompt in enumerate(odd)]
    batch = [Request(4 * len(odd), 2, 2 + 3 * (at > 0)) for at in range(4)]
    has_no_graph = "eager" in features or {"ngram", "decode-graph"} <= {*features}  # That needs a match for each.
    yield _numbered("between-sizes", None if has_no_graph else "replay", *alone, *batch)
    full = [Request(0, 3 + at % 3, 3 + 2 * (at % 4)) for at in range(most + 1)]
    yield _numbered("full-batch", "full batch", *full)
    joining = [Request(at, prompt, 9 - at) for at, prompt in enumerate([4, 1, 2, 9])]
    yield _numbered("joining", "prefill beside decodes", *joining)
    edges = [Request(0, block - 2, 5), Request(1, block + ("async" in features), 3)]
    yield _numbered("block-edges", "block edge", *edges)
    yield _numbered("max-length", "maximum length", Request(0, length - 6, 6), Request(0, 4, 8))
    drawn = [Request(at // 2, 3 + 2 * at, 5, sampled=at != 2) for at in range(4)]
    yield _numbered("sampled", None, *drawn)
    long = Request(1, min(limits.budget + 2, length - 8), 2, scored=True)
    yield _numbered("penalties", None, Request(0, 3, 2), Request(0, 9, 7, penalised=True), long)
    if "chunked" in features:
        decodes = [Request(0, 2, 7)] * (most - 1)
        yield _numbered(
            "chunks", "chunk", *decodes, Request(2, 2 * limits.budget + 1, 3), Request(20, limits.budget + 1, 2)
        )
    if "prefix" in features:
        size, later = block * (1 + (limits.drafts > 0 and 2 * block < length)), 4 + length // limits.budget
        hits = [Request(later, size + more, 3, shared=size, sampled=more == 1) for more in (0, 1, 9)]
        yield _numbered(
            "prefix-hits",
            None if size == block and limits.drafts else "cache hit",
            Request(0, size + 5, later + 6, shared=size),
            *hits,
        )
    if "preempt" in features:
        count = min(most, limits.blocks - 1)
        prompt = (limits.blocks - 1) // count * block - limits.drafts - 3
        new = 7 + limits.drafts + prompt // limits.budget * 2
        yield _numbered("preemption", "preemption", *[Request(0, prompt - at, new) for at in range(count)])
    if "cascade" in features:
        size, later = CASCADE_PREFIX + 2 * block, 2 + length // limits.budget
        sharing = [Request(later, size + 1 + at % 3, 4 + at % 3, shared=size) for at in range(CASCADE_REQUESTS)]
        yield _numbered("cascade", "cascade", Request(0, size + 3, 12 + later, shared=size), *sharing)
    if {"long", "prefix"} <= {*features}:
        long = Request(3, length - 2, 2, shared=2 * block)
        yield _numbered("long-after-hit", "cache hit", Request(0, 2 * block + 8, 2, shared=2 * block), long)
    if "window" in features:
        yield _numbered("window-edge", None, Request(0, WINDOW - 2, 5), Request(1, WINDOW + 1, 3))
    if limits.drafts:
        yield _numbered("drafts", "draft", *[Request(at, VOCABULARY + 3 * at, 8, repeats=True) for at in range(2)])
    yield random_schedule(0, limits)


def random_schedule(seed: int, limits: Limits) -> Schedule:
    draw = random.Random(seed)
    near = [size + step for size in (*limits.captures, limits.block, limits.budget) for step in (-1, 0, 1)]
    prompts = [size for size in (1, 2, 3, *near) if 0 < size <= limits.length - 16]
    requests = [
        Request(
            at=draw.randrange(8),
            prompt=(prompt := draw.choice(prompts)),
            new=draw.randrange(1, 9),
            text=draw.randrange(1000),
            shared=draw.choice([0, 0, min(prompt, limits.block)]),
            sampled=draw.random() < 0.2,
        )
        for _ in range(draw.randrange(2, limits.requests + 3))
    ]
    return Schedule(f"random-{seed}", tuple(requests))


def smaller(requests: tuple[Request, ...]) -> Iterator[tuple[Request, ...]]:
    """Schedules that are one step simpler, the boldest first."""
    if len(requests) > 2:
        yield from (requests[: len(requests) // 2], requests[len(requests) // 2 :])
    for at in range(len(requests)) if len(requests) > 1 else ():
        yield requests[:at] + requests[at + 1 :]
    if first := min(request.at for request in requests):
        yield tuple(dataclasses.replace(request, at=request.at - first) for request in requests)
    for at, request in enumerate(requests):
        changes: list[dict[str, Any]] = [*({flag: False} for flag in _FLAGS[1:]), {"shared": 0}, {"at": 0}]
        for name in ("new", "prompt"):
            value = getattr(request, name)
            changes += [{name: less} for less in dict.fromkeys([1, value // 2, value - 1]) if less >= 1]
        for change in changes:
            if (simpler := dataclasses.replace(request, **change)) != request:
                yield (*requests[:at], simpler, *requests[at + 1 :])
