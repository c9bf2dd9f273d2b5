"""Takes source out of a clone, and runs `shapecheck check` on it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def give_up(what, why):
    print(f"{what}\n{why.strip()}", file=sys.stderr)
    raise SystemExit(2)


@contextlib.contextmanager
def extracted(clone, commit, package=""):
    """A temporary folder with the Python files of a package, or of the whole tree, as they were at a commit."""
    with tempfile.TemporaryDirectory() as folder:
        pattern = f"{package}/*.py" if package else "*.py"
        archive = subprocess.run(["git", "-C", clone, "archive", commit, pattern], capture_output=True)
        if archive.returncode:
            give_up(f"{clone}: cannot extract {pattern} at {commit}", archive.stderr.decode(errors="replace"))
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        Path(folder, "pyproject.toml").touch()  # Keeps out the settings of any folder above.
        yield Path(folder)


def command(*arguments):
    return [sys.executable, "-m", "shapecheck", "check", "--format", "json", *map(str, arguments)]


def check(folder, *arguments):
    """The report, and the seconds that the whole command took."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SHAPECHECK")}
    start = time.perf_counter()
    done = subprocess.run(command(*arguments), cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode not in (0, 1) or not done.stdout:
        give_up(f"{arguments} was not fully checked", done.stderr)
    return json.loads(done.stdout), seconds


def check_at(clone, commit, *targets):
    with extracted(clone, commit, targets[0].partition("/")[0]) as folder:
        return check(folder, "--no-cache", *targets)
