"""Which files a folder stands for."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from shapecheck.core.base.errors import SettingsError

_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
_GIT_PLACES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages"})


class Patterns(NamedTuple):
    """Lines as in a .gitignore that lies in `base`."""

    base: Path
    spec: GitIgnoreSpec

    @staticmethod
    def of(base: Path, lines: Sequence[str]) -> "Patterns":
        try:
            return Patterns(base, GitIgnoreSpec.from_lines(lines))
        except ValueError as error:
            raise SettingsError(f"exclude: {error}") from None

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """True if the path is left out, False if it is let in again, and None if no line is about it."""
        name = path.relative_to(self.base).as_posix() if path.is_relative_to(self.base) else path.name
        return self.spec.check_file(name + "/" * is_folder).include


def is_excluded(path: Path, excluded: Sequence[Patterns]) -> bool:
    return any(patterns.verdict(path, os.path.isdir(path)) for patterns in excluded if patterns.base != path)


def _git(folder: Path, *words: str) -> bytes | None:
    """None if git is absent or refuses. A hook's variables would point it at another repository."""
    environment = {name: value for name, value in os.environ.items() if name not in _GIT_PLACES}
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-c", "core.fsmonitor=false", *words]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True).stdout
    return None


def _ignored_below(folder: Path) -> set[Path]:
    """What git ignores. A folder that it does not track is lent an empty repository."""
    listed = _git(folder, *_LIST_IGNORED)
    if listed is None or _is_whole(listed):
        project = next((each for each in folder.parents if os.path.exists(each / "pyproject.toml")), folder)
        with tempfile.TemporaryDirectory() as lent:
            _git(folder, "init", "--bare", "--template=", lent)
            tops = [folder] if listed else [project, folder]
            found = (_git(folder, "--git-dir", lent, "--work-tree", str(top), *_LIST_IGNORED) for top in tops)
            listed = next((each for each in found if each is not None and not _is_whole(each)), b"")
    return {folder / os.fsdecode(name) for name in listed.split(b"\0") if name}


def _is_whole(listed: bytes) -> bool:
    """Whether git names the folder itself, or one above it."""
    return listed.startswith((b"./", b"../"))


def python_files(folder: Path, excluded: Sequence[Patterns], errors: list[str]) -> Iterator[Path]:
    """Without hidden files, virtual environments and what git ignores. What leaves out `folder` itself is waived."""
    folder, ignored = Path(os.path.abspath(folder)), set[Path]()
    excluded = [patterns for patterns in excluded if patterns.base == folder or not patterns.verdict(folder, True)]

    def is_kept(path: Path, is_folder: bool) -> bool:
        is_left_out = path in ignored or any(patterns.verdict(path, is_folder) for patterns in excluded)
        return path.name[0] != "." and not is_left_out

    for name, folders, files in os.walk(folder, onerror=lambda e: errors.append(f"{e.filename}: {e.strerror}")):
        if (root := Path(name)) == folder or ".git" in (*folders, *files):
            ignored |= _ignored_below(root)
        plain = [f for f in folders if f not in _SKIPPED_FOLDERS and not os.path.exists(root / f / "pyvenv.cfg")]
        folders[:] = sorted(inner for inner in plain if is_kept(root / inner, True))
        yield from (root / f for f in sorted(files) if f.endswith(".py") and is_kept(root / f, False))
