"""The pytest plugin: collects case files as tests, and reports what was checked."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from shapecheck.cases.files import has_case_name, looks_like_case
from shapecheck.core import settings, tally
from shapecheck.core.errors import ContractError
from shapecheck.core.tally import Tally
from shapecheck.core.text import printable

_AT_START = pytest.StashKey[Tally]()
_OF_WORKERS = pytest.StashKey[Tally]()


def pytest_configure(config: pytest.Config) -> None:
    try:
        settings.current()
    except ContractError as error:
        raise pytest.UsageError(f"shapecheck: {error}") from None
    config.addinivalue_line("markers", "shapecheck: a replayed case file")
    config.stash[_AT_START], config.stash[_OF_WORKERS] = tally.snapshot(), Tally()


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if has_case_name(file_path) and _is_case(file_path, parent.session):
        return CaseFile.from_parent(parent, path=file_path)
    return None


def _is_case(path: Path, session: pytest.Session) -> bool:
    """A project has other JSON too. A damaged file among cases is collected, so that it fails."""
    folder = settings.current().cases
    if session.isinitpath(path) or (folder is not None and path.resolve().is_relative_to(folder.resolve())):
        return True
    verdict = looks_like_case(path)
    return verdict if verdict is not None else path.parent.name == "cases" or _holds_cases(path.parent)


@functools.cache
def _holds_cases(folder: Path) -> bool:
    return any(looks_like_case(path) for path in folder.iterdir() if has_case_name(path) and path.is_file())


class CaseFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        item = CaseItem.from_parent(self, name=self.path.stem)
        item.add_marker("shapecheck")
        yield item


class CaseItem(pytest.Item):
    def runtest(self) -> None:
        from shapecheck.cases.replay import replay

        try:
            outcome = replay(self.path)
        except ContractError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if (difference := outcome.difference()) is not None:
            skipped = [printable(f"skipped {rule}: {reason}") for rule, reason in outcome.skipped.items()]
            lines = [printable(f"{self.path}: {difference}"), *map(str, outcome.findings), *skipped]
            pytest.fail("\n".join(lines), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"case {self.name}"


def _counted_here(config: pytest.Config) -> Tally:
    return tally.snapshot() - config.stash[_AT_START]


def pytest_sessionfinish(session: pytest.Session) -> None:
    if (output := getattr(session.config, "workeroutput", None)) is not None:
        output["shapecheck"] = _counted_here(session.config).to_data()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if data := getattr(node, "workeroutput", {}).get("shapecheck"):
        node.config.stash[_OF_WORKERS] += Tally.from_data(data)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    total = _counted_here(config) + config.stash[_OF_WORKERS]
    if total.calls:
        terminalreporter.write_line(f"shapecheck: {total.headline()}")
        for line in total.skips() if config.get_verbosity() >= 0 else ():
            terminalreporter.write_line(f"  {line}")
