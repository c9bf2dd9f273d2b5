"""Compares what an engine served with plain models. They are fed the engine's tokens, so a near tie does no harm."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shapecheck.sweep.engines import Limits, Server, Step
from shapecheck.sweep.models import Model
from shapecheck.sweep.schedules import PENALTIES, Request


class Wrong(NamedTuple):
    """`kind` is `tokens`, `drafts` or `experts`. `where` tells one failure of a scenario from another."""

    kind: str
    where: str
    message: str
    draft: int = 0


def _lengths_before(steps: Sequence[Step], requests: Sequence[Request]) -> Iterator[tuple[int, Step, dict[int, int]]]:
    """Each step, with how many tokens each request had when it began."""
    known = {number: request.prompt for number, request in enumerate(requests)}
    for at, step in enumerate(steps):
        yield at, step, dict(known)
        for number, tokens in step.sampled.items():
            known[number] += len(tokens)


class Oracle:
    def __init__(self, server: Server, model: Model, requests: Sequence[Request]) -> None:
        self.server, self.model, self.requests = server, model, requests
        self.texts = {n: requests[n].tokens() + [token for token, _ in made] for n, made in server.finished.items()}
        self.plain = {n: model.run(text, requests[n].is_adapted, server.keeps_caches) for n, text in self.texts.items()}
        self.tolerance, self.worst = model.tolerance, 0.0

    def tokens(self) -> Wrong | None:
        """The first wrong token, in the order of steps."""
        step_of = defaultdict[tuple[int, int], int](lambda: len(self.server.steps))
        for at, step, known in _lengths_before(self.server.steps, self.requests):
            step_of |= {(n, known[n] + more): at for n, tokens in step.sampled.items() for more in range(len(tokens))}
        faults = [(step_of[number, place], number, place, fault) for number, place, fault in self._token_faults()]
        if not faults:
            return None
        step_number, number, place, fault = min(faults)
        where = f"request {number}, position {place}"
        return Wrong("tokens", where, f"{where}: {fault}; {self._first_difference(step_number)}")

    def _token_faults(self) -> Iterator[tuple[int, int, str]]:
        for number, request in enumerate(self.requests):
            made = self.server.finished.get(number, [])
            if len(made) != request.new:
                yield number, request.prompt + len(made), f"{len(made)} tokens came back for {request.new}"
                continue
            text, rows = self.texts[number], self.plain[number].logits[0]
            scores = self.server.scores.get(number, [])
            if len(scores) != (request.prompt - 1) * (request.scored and self.server.gives_scores):
                yield number, 1, f"{len(scores)} scores came back for a prompt of {request.prompt}"
            for place, given in enumerate([*scores, *(given for _, given in made)], request.prompt - len(scores)):
                token, row = text[place], rows[place - 1].log_softmax(-1)
                error = torch.tensor([value - float(row[each]) for each, value in given.items()] or [0.0]).abs().max()
                self.worst = max(self.worst, float(error))
                row = _penalised(rows[place - 1], text[:place], request.prompt) if request.penalised else row
                allowed = row.topk(request.sampling().get("top_k", len(row) if request.sampled else 1))
                if not error <= self.tolerance:
                    yield number, place, f"a log-probability is {error:.3g} from that of transformers"
                elif place >= request.prompt and row[token] < allowed.values[-1] - 2 * self.tolerance:
                    yield number, place, f"the token is {token}, where transformers allows {allowed.indices.tolist()}"

    def _first_difference(self, last: int) -> str:
        """A layer's keys and values follow from its input, so the first wrong cache shows where the fault is."""
        for at, step, known in _lengths_before(self.server.steps[: last + 1], self.requests):
            if not step.caches:
                return f"it is sampled in step {last}"
            for layer, caches in enumerate(step.caches[: self.model.target.config.num_hidden_layers]):
                held = (
                    torch.cat([cache.reshape(-1, self.model.target.config.head_dim) for cache in caches])
                    .float()
                    .nan_to_num(0)
                )
                if not all(self._is_cached(number, step, known[number], layer, held) for number in step.scheduled):
                    cause = (
                        f"in layer {layer - 1}, or as layer {layer} writes its cache" if layer else "in layer 0's cache"
                    )
                    return f"the first difference is in step {at}, {cause}"
        layer = self.model.target.config.num_hidden_layers - 1
        return f"the first difference is in step {last}, in layer {layer} or after it"

    def _is_cached(self, number: int, step: Step, known: int, layer: int, held: torch.Tensor) -> bool:
        if number not in self.plain:
            return True
        start, count = step.scheduled[number]
        places = slice(known - 1, known) if step.verified.get(number) else slice(start, min(start + count, known))
        own: Any = self.plain[number].past_key_values.layers[layer]
        rows = torch.cat([part[0, :, places].flatten(0, 1) for part in (own.keys, own.values)])
        return bool((torch.cdist(rows, held).amin(1) <= self.tolerance * held.shape[1] ** 0.5 / 2).all())

    def drafts(self, limits: Limits) -> Wrong | None:
        """A wrong draft only lowers the rate of acceptance, so no token shows it."""
        for at, step, known in _lengths_before(self.server.steps, self.requests):
            # vLLM drafts for no request of a step if one of them is near the maximum length.
            is_near_end = (
                max(start + count for start, count in step.scheduled.values()) + limits.drafts >= limits.length
            )
            for number, drafts in () if is_near_end else sorted(step.drafts.items()):
                length, text = known[number] + len(step.sampled.get(number, ())), self.texts.get(number, [])
                is_used = step.sampled.get(number) and length < len(text) and length + limits.drafts < limits.length - 1
                if is_used and (fault := self._draft_fault(text[:length], drafts, limits)):
                    where = f"request {number}, draft {fault[0]} after {length} tokens"
                    return Wrong("drafts", where, f"{where}: {fault[1]}; it is proposed in step {at}", fault[0])
        return None

    def _draft_fault(self, known: list[int], drafts: list[int], limits: Limits) -> tuple[int, str] | None:
        """Which is the first wrong one, and how."""
        if self.model.drafter is None:
            plain, drafts = _looked_up(known, limits.drafts), [token for token in drafts if token != -1]
            return None if drafts in plain else (0, f"the drafts are {drafts}, where a plain lookup gives {plain[0]}")
        if not all(0 <= token < self.model.target.config.vocab_size for token in drafts):
            return 0, f"the drafts are {drafts}"
        for at, (token, logits) in enumerate(zip(drafts, self.model.drafter.logits(known, drafts), strict=True)):
            if logits[token] < logits.max() - 2 * self.tolerance:
                return at, f"the token is {token}, where a plain {self.model.method} gives {int(logits.argmax())}"
        return None

    def experts(self) -> Wrong | None:
        """Padding may add to an expert's load, but nothing takes from it."""
        for number, given in sorted(self.server.routes.items()):
            plain = self.model.routes(self.texts[number][:-1])
            routes = torch.tensor(given.tolist())[:, -plain.shape[1] :].sort().values
            if routes.shape != plain.shape or not routes.equal(plain):
                where = f"request {number}"
                return Wrong("experts", where, f"{where} is said to have had {routes.tolist()}, not {plain.tolist()}")
        for count, loads in self.server.loads.items():
            tokens = [
                token
                for _, step, known in _lengths_before(self.server.steps[:count], self.requests)
                for number, (start, size) in step.scheduled.items()
                for token in self.texts[number][start : min(start + size, known[number])]
            ]
            least = torch.nn.functional.one_hot(self.model.routes(tokens), len(loads[0])).sum((0, 2))
            if (torch.tensor(loads)[: len(least)] < least).any():
                where = f"after {count} steps"
                return Wrong("experts", where, f"{where} their loads are {loads}, but they have had {least.tolist()}")
        return None


def _penalised(logits: torch.Tensor, known: list[int], prompt: int) -> torch.Tensor:
    seen, made = (torch.tensor(part).long().bincount(minlength=len(logits)) for part in (known, known[prompt:]))
    logits = logits / torch.where(seen > 0, PENALTIES["repetition_penalty"] ** logits.sign(), 1)
    return logits - PENALTIES["frequency_penalty"] * made - PENALTIES["presence_penalty"] * (made > 0)


NGRAM = 3


def _looked_up(known: list[int], count: int) -> list[list[int]]:
    """What follows each earlier occurrence of the longest ending that has one."""
    for size in range(min(NGRAM, len(known) - 1), 0, -1):
        ends = [end for end in range(size, len(known)) if known[end - size : end] == known[-size:]]
        if ends:
            return [known[end : end + count] for end in ends]
    return [[]]
