"""The pytest plugin: collects case files as tests, and reports what was checked."""

import functools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from shapecheck.cases.files import has_case_name, looks_like_case
from shapecheck.cases.replay import replay
from shapecheck.core.base import counts, settings
from shapecheck.core.base.counts import Counts
from shapecheck.core.base.errors import ContractError
from shapecheck.core.base.text import printable
from shapecheck.standins import installation
from shapecheck.testing import summary
from shapecheck.testing.forks import Forks

_AT_START = pytest.StashKey[Counts]()
_OF_WORKERS = pytest.StashKey[Counts]()
_REPLAYED = pytest.StashKey[Counts]()
_FORKS = pytest.StashKey[Forks]()
# pytest's options under which a session runs no test.
_WITHOUT_TESTS = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shapecheck")
    group.addoption(
        "--stand-ins",
        action="append",
        metavar="NAMES",
        help="provide these packages on the CPU, with commas between, such as torch_npu,flash_attn",
    )
    group.addoption("--replace-installed", action="store_true", help="let a stand-in hide an installed package")
    group.addoption(
        "--parity", action="store_true", help="also send each case through a live call and the source check"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may import the backend, so stand-ins go in before it. They go in again after its mocks."""
    options = early_config.known_args_namespace
    if options.stand_ins:
        try:
            provided = installation.Installation(options.stand_ins, options.replace_installed).__enter__()
        except ContractError as error:
            raise pytest.UsageError(f"shapecheck: --stand-ins: {error}") from None
        early_config.add_cleanup(provided.__exit__)


def _refresh_stand_ins() -> None:
    for provided in installation.active:
        provided.refresh()


def pytest_make_collect_report(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):
        _refresh_stand_ins()


def pytest_collection_finish(session: pytest.Session) -> None:
    """The project's contracts may import what a conftest mocks, so they are loaded only now."""
    if session.config.getoption("stand_ins"):
        try:
            installation.load_contracts()
        except ContractError as error:
            raise pytest.UsageError(f"shapecheck: {error}") from None
    _refresh_stand_ins()


def pytest_configure(config: pytest.Config) -> None:
    try:
        settings.current()
    except ContractError as error:
        raise pytest.UsageError(f"shapecheck: {error}") from None
    config.addinivalue_line("markers", "shapecheck: a replayed case file")
    config.stash[_AT_START], config.stash[_OF_WORKERS], config.stash[_REPLAYED] = counts.snapshot(), Counts(), Counts()
    config.stash[_FORKS] = Forks()
    config.add_cleanup(config.stash[_FORKS].close)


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
        before = counts.snapshot()
        try:
            installation.load_contracts()
            outcome = replay(self.path)
        except ContractError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        finally:
            self.config.stash[_REPLAYED] += counts.snapshot() - before
        if (difference := outcome.difference()) is not None:
            lines = [printable(f"{self.path}: {difference}"), *map(str, outcome.findings), *outcome.skips()]
            pytest.fail("\n".join(lines), pytrace=False)
        if self.config.getoption("parity"):
            from shapecheck.testing.parity import check_parity

            try:
                with counts.discarded():
                    self.user_properties += [("shapecheck parity", what) for what in check_parity(self.path).elements()]
            except AssertionError as error:
                raise pytest.fail.Exception("\n".join(map(printable, str(error).splitlines())), pytrace=False) from None

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"case {self.name}"


def _counted_here(config: pytest.Config) -> Counts:
    return counts.snapshot() - config.stash[_AT_START] + config.stash[_FORKS].total()


def _total(config: pytest.Config) -> Counts:
    return _counted_here(config) + config.stash[_OF_WORKERS]


def _reports(config: pytest.Config) -> list[pytest.TestReport]:
    stats = getattr(config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
    return [report for reports in stats.values() for report in reports if isinstance(report, pytest.TestReport)]


def _stand_ins_went_unused(config: pytest.Config) -> bool:
    """A replayed case is no call of a stand-in."""
    only_looks = any(config.getoption(name, False) for name in _WITHOUT_TESTS)
    # A run of case files alone needs no kernel, though `addopts` may name stand-ins.
    ran = [report for report in _reports(config) if not has_case_name(Path(report.fspath))]
    if not config.getoption("stand_ins") or only_looks or (config.stash[_REPLAYED].calls and not ran):
        return False
    return not summary.calls_stand_ins(_total(config) - config.stash[_REPLAYED])


def pytest_sessionfinish(session: pytest.Session) -> None:
    config = session.config
    if (output := getattr(config, "workeroutput", None)) is not None:
        output["shapecheck"] = [_counted_here(config).to_data(), config.stash[_REPLAYED].to_data()]
    elif session.exitstatus == pytest.ExitCode.OK and _stand_ins_went_unused(config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    if data := getattr(node, "workeroutput", {}).get("shapecheck"):
        node.config.stash[_OF_WORKERS] += Counts.from_data(data[0])
        node.config.stash[_REPLAYED] += Counts.from_data(data[1])


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    total, is_asked = _total(config), bool(config.getoption("stand_ins"))
    if total.calls:
        terminalreporter.write_line(f"shapecheck: {total.headline()}")
        live = total - config.stash[_REPLAYED]
        for line in [*summary.kernels(live), *total.skips()] if is_asked or config.get_verbosity() >= 0 else ():
            terminalreporter.write_line(f"  {line}")
    noted = [pair for report in _reports(config) if report.when == "call" for pair in report.user_properties]
    if compared := Counter(what for name, what in noted if name == "shapecheck parity"):
        terminalreporter.write_line(f"shapecheck: parity: {', '.join(f'{what}: {n}' for what, n in compared.items())}")
    if _stand_ins_went_unused(config):
        terminalreporter.write_line(f"shapecheck: {summary.NOTHING_CHECKED}", red=True, bold=True)
