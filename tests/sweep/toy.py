"""An engine of a few lines, in a git checkout, and the pack that sweeps it."""

import json
import os
import subprocess
import sys

RUNNER = """
import os
import time

import torch
import torch_npu
import transformers


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")


def next_row(model, tokens, batch):
    if batch == 4:
        tokens = list(tokens)
    MISTAKE
    return model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)


def never_called():
    return 1
"""
PACK = """
import torch

from shapecheck.sweep import Engine, Refused, Server, Step
from shapecheck.sweep.oracles import _penalised


class Toy(Server):
    def __init__(self, limits, path):
        from toy import runner

        super().__init__()
        self.limits, self.model, self.waiting = limits, runner.load(path), {}
        self.attention = self.drafter = runner.next_row
        self.sampling = {}

    def add(self, number, prompt, count, sampling, is_adapted):
        self.waiting[number], self.sampling[number] = (prompt, count, []), sampling
        if "prompt_logprobs" in sampling:
            rows = self.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
            self.scores[number] = [{token: row[token].item()} for token, row in zip(prompt[1:], rows)]

    def is_busy(self):
        return bool(self.waiting)

    def step(self):
        self.steps.append(step := Step({}))
        batch = list(self.waiting.items())[: self.limits.requests]
        for number, (prompt, count, made) in batch:
            tokens = prompt + [token for token, _ in made]
            row = self.attention(self.model, tokens, len(batch))
            logits = self.model(torch.tensor([tokens])).logits[0, -1]
            drawn = _penalised(logits, tokens, len(prompt)) if "presence_penalty" in self.sampling[number] else row
            made.append((best := int(drawn.argmax()), {best: row[best].item()}))
            step.scheduled[number] = (len(tokens) - 1, 1) if len(made) > 1 else (0, len(tokens))
            step.sampled[number] = [best]
            if len(made) == count:
                self.finished[number] = self.waiting.pop(number)[2]


class ToyEngine(Engine):
    name, packages, stand_ins, block_size = "toy", ("toy",), ("torch_npu", "pretend_npu"), 16

    def factors(self, source):
        return [("eager",), ("", "chunked", "window", "tp2")]

    def allows(self, features):
        return True

    def prepare(self, source, scratch): ...

    def load(self):
        import toy.runner

    def start(self, features, limits, files):
        if "window" in features:
            raise Refused("no windows")
        return Toy(limits, files["model"])


ToyEngine()
"""


class Checkout:
    def __init__(self, project):
        self.project = project
        project.write("site/toy_pack.py", PACK)
        project.write("site/toy_pack-1.dist-info/METADATA", "Name: toy-pack\nVersion: 1\n")
        project.write("site/toy_pack-1.dist-info/entry_points.txt", "[shapecheck.packs]\ntoy = toy_pack\n")
        project.write(".gitignore", "__pycache__\n")
        project.write("toy/__init__.py", "")
        self.edit()
        for command in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm first"):
            self.git(command)

    def git(self, command):
        return subprocess.run(["git", *command.split()], check=True, capture_output=True, text=True).stdout

    def edit(self, *mistakes, before=""):
        self.file = self.project.write("toy/runner.py", before + RUNNER.replace("MISTAKE", "\n    ".join(mistakes)))

    def line_of(self, text):
        return next(at for at, line in enumerate(self.file.read_text().splitlines(), 1) if text in line)

    def start(self, *arguments):
        command = [sys.executable, "-m", "shapecheck", "sweep", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(self.project.path / "site")}, **pipes)

    def run(self, *arguments):
        out, err = (process := self.start(*arguments)).communicate(timeout=600)
        return process.returncode, out, err

    def report(self, *arguments):
        code, out, err = self.run("--format", "json", *arguments)
        assert out, err
        return code, json.loads(out)
