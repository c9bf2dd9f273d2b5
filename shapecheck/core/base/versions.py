"""Which release of a package, and which chip, the rules are applied for."""

import functools
import re

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from shapecheck.core.base.errors import nearest, suggestion

CHIPS = {"a2": "A2", "910b": "A2", "a3": "A3", "910c": "A3", "310p": "310P", "950": "950", "a5": "950"}
STAND_IN = "standin"  # The local part of the version that a stand-in package claims.
_KNOWN = "chip compute-capability cann flash-attn flashinfer torch torch-npu vllm vllm-ascend vllm-gaudi".split()
_DISTRIBUTIONS = {"flashinfer": "flashinfer-python"}


def parse_versions(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError(f'expected a table such as {{vllm = "0.8.5"}}, not {table!r}')
    versions = {}
    for key, value in table.items():
        name = canonical(key)
        if name not in _KNOWN and (meant := nearest(name, _KNOWN, 0.75)) and installed(name) is None:
            raise ValueError(f"unknown package {key!r}; did you mean {meant!r}?")
        if not isinstance(value, str):
            raise ValueError(f"the version of {key} must be in quotes, not {value!r}")
        versions[name] = _chip(value) if name == "chip" else _release(key, value)
    return versions


def _chip(value: str) -> str:
    name = value.lower().removeprefix("ascend").removeprefix("atlas").strip(" -_")
    if name not in CHIPS:
        raise ValueError(f"unknown chip {value!r}{suggestion(value, CHIPS.values(), 0)}")
    return CHIPS[name]


def _release(package: str, value: str) -> str:
    if canonical(package) == "compute-capability" and not re.fullmatch(r"\d\d?\.\d", value):
        raise ValueError(f"{value!r} is not a compute capability; write that of sm_90 as '9.0'")
    try:
        return Version(value).public
    except InvalidVersion:
        raise ValueError(f"{value!r} is not a version of {package}; write it like '0.8.5'") from None


@functools.cache
def installed(package: str) -> str | None:
    """The installed release. A development build may hold any commit, so it counts as unknown, as a stand-in does."""
    from importlib import metadata

    if package == "chip":
        return None
    for distribution in (_DISTRIBUTIONS.get(package, package), package):
        try:
            version = Version(metadata.version(distribution))
        except (metadata.PackageNotFoundError, InvalidVersion, TypeError):
            continue
        return None if version.is_devrelease or version.local == STAND_IN else version.public
    return None


@functools.cache
def canonical(package: str) -> str:
    """One name for a package, whether it is given as imported or as installed."""
    name = str(canonicalize_name(package))
    return next((imported for imported, published in _DISTRIBUTIONS.items() if published == name), name)


@functools.cache
def satisfies(version: str, specifier: str) -> bool:
    """Release candidates and post-releases count as the release that they belong to."""
    return Version(version).base_version in SpecifierSet(specifier)
