"""`stand_ins()`: puts stand-in packages in place, and takes them out again."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from shapecheck.core.base import versions
from shapecheck.core.base.errors import SettingsError, suggestion
from shapecheck.core.contracts import loading
from shapecheck.core.contracts.packages import PACKAGES, Package
from shapecheck.runtime import children
from shapecheck.runtime.imports import Watcher, is_loading
from shapecheck.standins.contents import Contents
from shapecheck.standins.finders import Finder, is_stand_in
from shapecheck.standins.patches import Patches

VARIABLE = "SHAPECHECK_STAND_INS"

active: list["Installation"] = []


@contextlib.contextmanager
def stand_ins(*names: str, replace: bool = False) -> Iterator[None]:
    """Provide the named packages, checked and computing on the CPU, here and in new Python processes.

    Packs declare the names. A mock of such a package is given the stand-in's kernels. If one is really installed,
    that is an error, unless `replace` is set.

    >>> with stand_ins("flash_attn"):
    ...     from flash_attn import flash_attn_func
    ...     assert flash_attn_func(*torch.ones(3, 1, 5, 2, 64).half()).shape == (1, 5, 2, 64)
    """
    importlib.import_module("torch")
    with Installation(names, replace):
        load_contracts()
        yield


def load_contracts(modules: Sequence[str] = ()) -> None:
    """The project's modules may import packages that only a stand-in can provide here."""
    missing: list[str] = []
    while True:
        try:
            with Installation(missing) if missing else contextlib.nullcontext():
                loading.load()
                for name in modules:
                    loading.load_module(name, Path.cwd(), "--contracts")
                return
        except SettingsError as error:
            cause = error.__context__
            lacking = f"{cause.name}." if isinstance(cause, ModuleNotFoundError) else "?"
            more = [name for name in PACKAGES if f"{name}.".startswith(lacking) and name not in missing]
            if not more:
                raise
            missing += more


def chosen(names: Iterable[str], replace: bool, is_first: bool = True) -> list[Package]:
    """Each of `names` may hold several, with commas between. `is_first` unless a parent process has chosen them."""
    spelt = [part.strip().replace("-", "_") for name in names for part in str(name).split(",") if part.strip()]
    loading.load_packs()
    if not PACKAGES.keys() >= set(spelt):
        load_contracts()
    if not spelt:
        raise SettingsError(f"name at least one stand-in: {', '.join(PACKAGES)}")
    for name in spelt:
        if name not in PACKAGES:
            raise SettingsError(f"no stand-in is called {name!r}{suggestion(name, PACKAGES, 0)}")
        if requires := PACKAGES[name].requires:
            if is_first:
                requires()
        elif not replace and "." not in name and name not in _names(active) and (found := _really_at(name)):
            raise SettingsError(
                f"{name} is installed, at {found}; to hide it behind the stand-in, "
                "pass replace=True, or --replace-installed on the command line"
            )
    return [PACKAGES[name] for name in dict.fromkeys(spelt)]


def environment(packages: Iterable[Package]) -> dict[str, str]:
    """The variables that give a new Python process these stand-ins, beside those that it would get anyway."""
    names = [*os.environ.get(VARIABLE, "").split(","), *(package.name for package in packages)]
    return {"PYTHONPATH": children.startup_path(), VARIABLE: ",".join(filter(None, dict.fromkeys(names)))}


def install_until_exit(names: str) -> None:
    """`startup/sitecustomize.py` calls this. The parent process has dealt with installed packages."""
    Installation([names], replace=True, is_first=False).__enter__()
    children.calm_pytest()


def _names(installations: Iterable["Installation"]) -> set[str]:
    return {package.name for installation in installations for package in installation.packages}


def _is_real(module: Any) -> bool:
    """Mocks and hand-made modules were not loaded from a file."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return isinstance(spec, ModuleSpec) and spec.has_location


def _really_at(name: str) -> str | None:
    if name in sys.modules:
        return sys.modules[name].__spec__.origin if _is_real(sys.modules[name]) else None  # type: ignore[union-attr]
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return next((spec.origin for spec in specs if spec is not None and spec.has_location), None)


class Installation:
    """Imports nothing by itself: each part is set up when its module is imported, or by `refresh`."""

    def __init__(self, names: Iterable[str], replace: bool = False, is_first: bool = True) -> None:
        self.packages = chosen(names, replace, is_first)
        self._contents = list(map(Contents, self.packages))
        self._modules = {name: contents for contents in self._contents for name in contents.modules}
        self._fallbacks = {name: contents for contents in self._contents for name in contents.fallbacks}
        self._hooks: list[tuple[str, Callable[[Any, Patches], None]]]
        self._hooks = [("torch", functools.partial(_extend_torch, contents)) for contents in self._contents]
        self._hooks += [hook for package in self.packages for hook in package.hooks.items()]
        self._patches = Patches()
        self._hooked: set[tuple[str, object]] = set()

    def __enter__(self) -> "Installation":
        patches = self._patches
        patches.member(active, self)
        patches.callback(versions.installed.cache_clear)
        versions.installed.cache_clear()
        self._set_aside()
        patches.member(sys.meta_path, Finder(self._modules, self._fill))
        patches.member(sys.meta_path, Finder(self._fallbacks, self._fill), first=False)
        patches.member(sys.meta_path, Watcher(dict(self._hooks).__contains__, self._imported))
        for variable, value in environment(self.packages).items():
            patches.item(os.environ, variable, value)
        try:
            if "torch" in sys.modules:
                self.refresh()
            else:
                self._run_hooks()
        except BaseException:
            patches.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._patches.close()

    def _set_aside(self) -> None:
        """Real modules of these packages leave `sys.modules`, and all of them are as they were at the end."""
        roots = tuple(f"{package.name}." for package in self.packages if not package.requires)

        def is_ours(name: str) -> bool:
            return f"{name}.".startswith(roots) or (name in self._fallbacks and is_stand_in(sys.modules[name]))

        before = {name: module for name, module in list(sys.modules.items()) if is_ours(name)}

        def put_back() -> None:
            for name in [name for name in list(sys.modules) if is_ours(name) and name not in before]:
                parent, _, child = name.rpartition(".")
                owner, module = sys.modules.get(parent), sys.modules.pop(name)
                if getattr(owner, "__dict__", {}).get(child) is module and not is_stand_in(owner):
                    del vars(owner)[child]
            sys.modules.update(before)
            for name, module in before.items():
                parent, _, child = name.rpartition(".")
                if _is_real(module) and parent in sys.modules and not f"{parent}.".startswith(roots):
                    setattr(sys.modules[parent], child, module)

        self._patches.callback(put_back)
        for name, module in before.items():
            if module is None or _is_real(module):
                parent, _, child = name.rpartition(".")
                del sys.modules[name]
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)

    def refresh(self) -> None:
        """Give the stand-ins' members to whatever has taken their modules' places, such as a conftest's mocks."""
        for name in [*self._modules, *self._fallbacks]:
            if (module := sys.modules.get(name)) is not None and not _is_real(module):
                self._fill(name, module)
        self._hooked = {hooked for hooked in self._hooked if hooked[0] != "torch"}
        self._run_hooks()

    def _imported(self) -> None:
        """A conftest may have put its mocks in place before it imports torch."""
        is_new = all(name != "torch" for name, _ in self._hooked)
        if is_new and "torch" in sys.modules and not is_loading(sys.modules["torch"]):
            self.refresh()
        self._run_hooks()

    def _run_hooks(self) -> None:
        for name, hook in self._hooks:
            module = sys.modules.get(name)
            if module is not None and (name, hook) not in self._hooked and not is_loading(module):
                self._hooked.add((name, hook))
                hook(module, self._patches)

    def _fill(self, name: str, module: Any) -> None:
        contents = self._modules.get(name) or self._fallbacks[name]
        members, missing = contents.members(name), functools.partial(contents.missing, name)
        if is_stand_in(module):
            vars(module).update(members, __getattr__=missing)
        else:
            self._overlay(name, module, members, missing)
        for child in self._modules:
            parent, _, attribute = child.rpartition(".")
            if parent == name and name in self._modules:
                self._set(module, attribute, importlib.import_module(child))

    def _set(self, module: Any, name: str, value: Any) -> None:
        if is_stand_in(module) and is_stand_in(value):
            setattr(module, name, value)
        else:
            self._patches.attribute(module, name, value)

    def _overlay(self, name: str, mock: Any, members: Mapping[str, Any], missing: Callable[[str], Any]) -> None:
        """Clients that are loaded already hold the mock, and perhaps its members."""
        held = {**vars(mock), **vars(mock).get("_mock_children", {})}
        stale = {id(held[key]) for key, new in members.items() if callable(held.get(key)) and held[key] is not new}
        if "__getattr__" not in held and type(mock) is type(sys):
            members = {**members, "__getattr__": missing}
        if not isinstance(held.get("__spec__"), ModuleSpec):
            members = {**members, "__spec__": ModuleSpec(name, None, is_package=True)}
        for key, value in {"__path__": held.get("__path__", []), **members}.items():
            self._patches.attribute(mock, key, value)
        for client in list(sys.modules.values()) if stale else ():
            for key, value in list(vars(client).items()) if _is_real(client) else ():
                if id(value) in stale and key in members:
                    self._patches.attribute(client, key, members[key])


def _extend_torch(contents: Contents, torch: Any, patches: Patches) -> None:
    from shapecheck.device import naming
    from shapecheck.standins import namespaces

    for name in contents.namespaces:
        namespaces.provide(
            name, contents.package.name, contents.members(name), functools.partial(contents.missing, name), patches
        )
    if contents.package.device and contents.device_module:
        naming.provide(contents.package.device, importlib.import_module(contents.device_module), patches)
