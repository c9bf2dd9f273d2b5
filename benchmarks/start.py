"""The cost of starting, beside that of another checkout of shapecheck, such as a release's.

python benchmarks/start.py OTHER_CHECKOUT
"""

import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
SOURCE = HERE / "examples/founding/ascend_5397.py"
COMMANDS = {
    "import shapecheck": ["-c", "import shapecheck"],
    "check, one file": ["-m", "shapecheck", "check", "--no-cache", SOURCE],
    "guard()": ["-c", "import shapecheck\nwith shapecheck.guard(): pass"],
    "guard(), with torch": ["-c", "import torch, shapecheck\nwith shapecheck.guard(): pass"],
}


def seconds(checkout, arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=checkout, env=environment, capture_output=True, text=True)
    if done.stderr:
        sys.exit(done.stderr)
    return time.perf_counter() - began


for name, arguments in COMMANDS.items():
    rounds = [[seconds(checkout, arguments) for checkout in (HERE, sys.argv[1])] for _ in range(7)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)
