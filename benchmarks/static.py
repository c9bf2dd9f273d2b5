"""`shapecheck check` on upstream source: recall, precision, reach, sensitivity and speed.

python benchmarks/static.py VLLM_ASCEND VLLM_GAUDI VLLM [--only recall precision reach sensitivity speed]

The speed part needs Linux, and pyrefly on the PATH.
"""

import argparse
import ast
import collections
import json
import shutil
import subprocess
import time
from pathlib import Path

import call_mutants
import trees

HEAD, BEFORE_5397 = "182b75ea84", "bc5b7a5fb5^"
TREES = [("vllm-ascend", HEAD), ("vllm-ascend", "releases/v0.18.0"), ("vllm-gaudi", "091bbadda1"), ("vllm", "cc5befb")]


def recall(clones):
    """A bug counts if its rule is reported in one of its functions at the fix's parent, and not at the fix."""
    bugs, outcomes = json.loads(Path(__file__).with_name("source_bugs.json").read_text()), collections.Counter()
    for bug in bugs:

        def levels(commit, bug=bug):
            report, _ = trees.check_at(clones[bug["bug"].partition("#")[0]], commit, *bug["files"])
            return {
                f["level"] for f in report["findings"] if f["rule"] == bug["rule"] and f["function"] in bug["functions"]
            }

        before = levels(f"{bug['fix']}^")
        outcome = "missed" if not before else "still reported at the fix" if levels(bug["fix"]) else "found"
        outcomes[outcome] += 1
        print(f"| {bug['bug']} | {outcome} | {min(before, default='')} | `{bug['rule']}` |", flush=True)
    print(f"recall: {outcomes['found']} of {len(bugs)}; {dict(outcomes)}")


def precision(clones):
    for name, commit in TREES:
        with trees.extracted(clones[name], commit) as folder:
            report, seconds = trees.check(folder, "--no-cache", ".")
        levels = collections.Counter(finding["level"] for finding in report["findings"])
        print(f"{name} at {commit}, {seconds:.0f} s: {dict(levels)} {report['summary']}", flush=True)
        for f in report["findings"]:
            print(f"  {f['level']}[{f['rule']}] {f['path']}:{f['line']}: {f['message'][:100]}")


def reach(clones):
    with trees.extracted(clones["vllm-ascend"], HEAD, "vllm_ascend") as folder:
        report, _ = trees.check(folder, "--no-cache", "--undecided", "vllm_ascend")
        spelt = sum(len(list(call_mutants.kernel_calls(ast.parse(file.read_bytes())))) for file in folder.rglob("*.py"))
    summary = report["summary"]
    missed = [entry for entry in report["undecided"] if entry["reason"].startswith(("no path", "the budget of steps"))]
    decided = summary["proved"] + summary["violated"]
    print(f"reach: {summary['call_sites']} call sites ({spelt} spell out a kernel), {len(missed)} not reached")
    print(f"decided: {decided} of {decided + summary['undecided']}, {decided / (decided + summary['undecided']):.0%}")


def sensitivity(clones):
    """All calls are mutated at once. A mutant is caught if its call gets a finding of a rule that it did not have."""
    with trees.extracted(clones["vllm-ascend"], HEAD, "vllm_ascend") as folder:
        sources = {file: file.read_bytes() for file in sorted(folder.rglob("*.py"))}
        sources = {file: text for file, text in sources.items() if any(call_mutants.kernel_calls(ast.parse(text)))}

        def findings():
            report, _ = trees.check(folder, "--no-cache", *sources)
            return {(folder / f["path"], f["line"], f["rule"]) for f in report["findings"]}

        before = findings()
        for mutation in call_mutants.MUTATIONS:
            sites = set()
            for file, text in sources.items():
                changed, lines = call_mutants.mutated(text, mutation)
                file.write_bytes(changed)
                sites |= {(file, line) for line in lines}
            caught = sites & {(file, line) for file, line, _ in findings() - before}
            print(f"{mutation.__name__}: {len(caught)} of {len(sites)} caught", flush=True)


def _memory_of(pid):
    """The proportional set size of a process and its children, in MB."""
    try:
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0]) / 1000
        children = [
            child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
        ]
    except (OSError, IndexError):
        return 0
    return own + sum(map(_memory_of, children))


def _timed(command, folder, watch_memory=False):
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while watch_memory and process.poll() is None:
        peak = max(peak, _memory_of(process.pid))
        time.sleep(0.5)
    if process.wait() not in (0, 1):
        trees.give_up(f"{command} failed", "")
    return time.perf_counter() - start, peak


def speed(clones):
    with trees.extracted(clones["vllm-ascend"], BEFORE_5397, "vllm_ascend") as folder:
        commands = {
            "pyrefly": ["pyrefly", "check", "vllm_ascend"],
            "no cache": trees.command("--no-cache", "vllm_ascend"),
            "nothing changed": trees.command("vllm_ascend"),
        }
        trees.check(folder, "vllm_ascend")
        rounds = [{name: _timed(command, folder)[0] for name, command in commands.items()} for _ in range(3)]
        best = {name: min(times[name] for times in rounds) for name in commands}
        for name, seconds in best.items():
            print(f"{name}: {seconds:.2f} s, {seconds / best['pyrefly']:.2f} times pyrefly", flush=True)
        for copy in range(10):
            shutil.copytree(folder / "vllm_ascend", folder / "ten" / f"copy{copy}" / "vllm_ascend")
        seconds, peak = _timed(trees.command("--no-cache", "ten"), folder, watch_memory=True)
        print(
            f"ten copies: {seconds:.0f} s, {seconds / best['no cache']:.1f} times one, {peak:.0f} MB in all processes"
        )


def main():
    parts = {part.__name__: part for part in (recall, precision, reach, sensitivity, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clones", nargs=3, help="vllm-ascend, vllm-gaudi, and vLLM or HabanaAI/vllm-fork")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](dict(zip(("vllm-ascend", "vllm-gaudi", "vllm"), arguments.clones, strict=True)))


if __name__ == "__main__":
    main()
