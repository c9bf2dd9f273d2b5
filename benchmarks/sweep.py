"""The default sweep of one engine: its time, its memory and its findings, or whether it finds planted mistakes.

python benchmarks/sweep.py SOURCE [--plants FILE] [--baseline FILE] [OPTIONS OF THE SWEEP]

SOURCE holds the engine's package, and is not changed. Run it with the Python of `make engine`. The file of plants is
`{"name": [{"file": ..., "old": ..., "new": ...}]}`, where the first `old` is replaced. An edit may instead have
`"lines": [first, last]` and `"with"`. Each is swept with `--fail-fast`, in a git checkout with `--since HEAD` too,
against a baseline of the unedited engine. If the file of `--baseline` exists, it is taken for that.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil


def memory_of(process):
    """A page that forks share counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def sweep(source, *options, patience=math.inf):
    command = [sys.executable, "-m", "shapecheck", "sweep", source, "--format", "json", *options]
    began, times, peak = time.monotonic(), [], 0
    with tempfile.TemporaryFile() as out:
        process = psutil.Popen(command, stdout=out, stderr=subprocess.PIPE, text=True)
        lines = ((line, time.monotonic() - began) for line in process.stderr)
        (reader := threading.Thread(target=times.extend, args=[lines])).start()
        while reader.is_alive():
            peak = max(peak, memory_of(process))
            reader.join(3)
            if time.monotonic() - began > patience and reader.is_alive():
                patience = math.inf
                process.terminate()
        if process.wait() not in (0, 1) and not out.tell():
            sys.exit("".join(line for line, _ in times[-5:]))
        out.seek(0)
        report = json.load(out)
    first = next((seconds for line, seconds in times if line.startswith("[1/")), math.nan)
    return report, f"{time.monotonic() - began:.0f} s, the first result after {first:.0f} s, {peak / 1e9:.1f} GB"


def show(report):
    print(" ", dict(Counter(each["outcome"] for each in report["scenarios"])), flush=True)
    for each in report["findings"]:
        place = f"{Path(each['path']).name}:{each['line']}"
        print(f"  {each['level']}[{each['rule']}] {place}, {len(each['scenarios'])} scenarios: {each['message']}")
        print(f"    {each['repeat'].split()[-1]}", flush=True)


@contextlib.contextmanager
def planted(copy, edits):
    before = {copy / edit["file"]: (copy / edit["file"]).read_text() for edit in edits}
    for edit in edits:
        text = (file := copy / edit["file"]).read_text()
        if "lines" in edit:
            rows, (first, last) = text.splitlines(keepends=True), edit["lines"]
            file.write_text("".join([*rows[: first - 1], edit["with"] + "\n", *rows[last:]]))
        elif edit["old"] in text:
            file.write_text(text.replace(edit["old"], edit["new"], 1))
        else:
            sys.exit(f"{edit['file']} does not have {edit['old']!r}")
    yield
    for file, text in before.items():
        file.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--plants", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--patience", type=float, default=math.inf, help="seconds after which a plant's sweep is ended")
    given, options = parser.parse_known_args()
    if not given.plants:
        report, cost = sweep(given.source, *options, *["--baseline", given.baseline] * bool(given.baseline))
        print(cost)
        show(report)
        return
    with tempfile.TemporaryDirectory() as scratch:
        baseline = given.baseline or Path(scratch, "baseline.json")
        if not baseline.exists():
            report, cost = sweep(given.source, "--baseline", baseline, "--update-baseline", *options)
            print(f"the baseline: {cost}")
            show(report)
        subprocess.run(["cp", "-a", given.source, copy := Path(scratch, "engine")], check=True)
        options += ["--since", "HEAD"] * (copy / ".git").exists()
        for name, edits in json.loads(given.plants.read_bytes()).items():
            with planted(copy, edits):
                report, cost = sweep(copy, "--baseline", baseline, "--fail-fast", *options, patience=given.patience)
            print(f"{name}: {'found' if report['findings'] else 'MISSED'}, {cost}")
            show(report)


if __name__ == "__main__":
    main()
