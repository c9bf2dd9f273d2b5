"""Drives a vLLM engine step by step, and notes what each step did."""

import collections
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from shapecheck.sweep import Refused, Server, Step


def after(owner: Any, name: str, note: Callable[..., None]) -> None:
    """`note` gets the result of each call, and then its arguments."""
    original = getattr(owner, name)

    def noting(*args: Any, **kwargs: Any) -> Any:
        note(result := original(*args, **kwargs), *args)
        return result

    setattr(owner, name, noting)


class VllmServer(Server):
    def __init__(self, options: Mapping[str, Any], adapter: Path | None) -> None:
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.engine.llm_engine import LLMEngine

        super().__init__()
        self._adapter, self._logprobs = adapter, options["max_logprobs"] or None
        self.gives_scores = self._logprobs is not None
        try:
            config = EngineArgs(**options).create_engine_config()
        except (ValueError, NotImplementedError) as error:
            raise Refused(error) from None
        if options["async_scheduling"] and not config.scheduler_config.async_scheduling:
            raise Refused("it has switched async scheduling off")
        self._engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        core = self._engine.engine_core.engine_core
        self._scheduler, self._runner = core.scheduler, core.model_executor.driver_worker.worker.model_runner
        layers = self._runner.vllm_config.compilation_config.static_forward_context.values()
        self._layers = [each for each in layers if hasattr(each, "impl")]
        impl = type(self._layers[-1].impl)
        self.attention = getattr(impl, "forward", None) or impl.forward_mqa
        self._proposer = getattr(self._runner, "drafter", None) or getattr(self._runner, "speculator", None)
        self.drafter = getattr(self._proposer, "_propose", None) or getattr(self._proposer, "propose", self.attention)
        self._pending = collections.deque[Step]()
        after(self._scheduler, "schedule", self._scheduled)
        after(core.model_executor, "sample_tokens", self._sampled)
        after(self._scheduler, "update_from_output", self._returned)
        if hasattr(backend := sys.modules[self.attention.__module__], "cascade_attention"):
            after(backend, "cascade_attention", lambda *_: self.reached.update(["cascade"]))

    def _scheduled(self, output: Any, *args: Any) -> None:
        counts, requests = output.num_scheduled_tokens, self._scheduler.requests
        step = Step({int(name): (requests[name].num_computed_tokens - n, n) for name, n in counts.items()})
        step.verified = {int(name): len(drafts) for name, drafts in output.scheduled_spec_decode_tokens.items()}
        self.reached["preemption"] += len(output.preempted_req_ids or ())
        self._pending.append(step)
        self._names = list(counts)
        if counts:
            self.steps.append(step)

    def _sampled(self, output: Any, *args: Any) -> None:
        step, runner = self._pending[-1], self._runner
        if isinstance(output, Future) and output.done():
            output.result()  # Or an error would wait there, while the next step starts.
        if self.keeps_caches:
            step.caches = [[cache.cpu() for cache in _tensors(layer.kv_cache)] for layer in self._layers]
        if self._proposer is None:
            return
        if states := getattr(runner, "req_states", None):
            rows = states.draft_tokens.tolist()
            step.drafts = {int(name): rows[states.req_id_to_index[name]] for name in self._names}
        elif (drafts := runner._draft_token_ids) is not None:
            rows = drafts if isinstance(drafts, list) else drafts.tolist()
            step.drafts = {int(name): list(row) for name, row in zip(runner.input_batch.req_ids, rows, strict=False)}

    def _returned(self, result: Any, scheduled: Any, output: Any) -> None:
        rows = zip(output.req_ids, output.sampled_token_ids or (), strict=False)
        self._pending.popleft().sampled = {int(name): list(tokens) for name, tokens in rows}

    def add(self, number: int, prompt: list[int], count: int, sampling: Mapping[str, Any], is_adapted: bool) -> None:
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        fixed = {"max_tokens": count, "ignore_eos": True, "detokenize": False, "logprobs": self._logprobs}
        if not self.gives_scores:
            sampling = {name: value for name, value in sampling.items() if name != "prompt_logprobs"}
        options = SamplingParams(**{"temperature": 0, **sampling}, **fixed)
        adapter = LoRARequest("adapter", 1, str(self._adapter)) if self._adapter and is_adapted else None
        self._engine.add_request(str(number), {"prompt_token_ids": prompt}, options, lora_request=adapter)

    def step(self) -> None:
        for output in self._engine.step():
            if output.finished:
                made = output.outputs[0]
                given = _numbers(made.logprobs or [])
                self.scores[int(output.request_id)] = _numbers((output.prompt_logprobs or [])[1:])
                given += [{}] * (len(made.token_ids) - len(given))
                if (routes := getattr(made, "routed_experts", None)) is not None:
                    self.routes[int(output.request_id)] = routes
                self.finished[int(output.request_id)] = list(zip(made.token_ids, given, strict=False))

    def is_busy(self) -> bool:
        return bool(self._engine.has_unfinished_requests())


def _numbers(rows: Any) -> list[dict[int, float]]:
    return [{token: entry.logprob for token, entry in row.items()} for row in rows]


def _tensors(cache: Any) -> list[Any]:
    return [each for part in cache for each in _tensors(part)] if isinstance(cache, list | tuple) else [cache]
