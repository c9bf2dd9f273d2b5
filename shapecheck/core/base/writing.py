"""Writes a file so that no reader sees half of it, and no writer undoes another's work."""

import contextlib
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")
_LOCK_TRIES = 1000


def write_whole(path: Path, text: str) -> None:
    """Written under a hidden name, then renamed. A symbolic link is followed, and permissions are kept."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def turn_at(folder: Path) -> Iterator[None]:
    """Writers take turns. A killed one loses the lock, and its draft is cleared here.

    Where the folder cannot be locked, or another writer is stuck, the block runs anyway.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        for _ in range(_LOCK_TRIES):
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
                    (folder / name).unlink()
            except BlockingIOError:
                time.sleep(0.005)
                continue
            except OSError:
                pass
            break
        yield
    finally:
        with contextlib.suppress(OSError):  # A child forked meanwhile shares the lock, so closing is not enough.
            fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)
