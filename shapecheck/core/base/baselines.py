"""The file of accepted findings. `check` and `sweep` each have a part of it, and keep the other's."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shapecheck.core.base.errors import SettingsError
from shapecheck.core.base.text import read_text
from shapecheck.core.base.writing import turn_at, write_whole

_FORMAT = 1
_MAX_BYTES = 16 * 2**20


@contextlib.contextmanager
def reading(file: Path, must_exist: bool) -> Iterator[dict[str, Any]]:
    """Its contents, for a block that takes them apart. One that is yet to be written is empty."""
    try:
        is_new = not must_exist and not file.exists()
        data = {"baseline": _FORMAT, "findings": []} if is_new else json.loads(read_text(file, _MAX_BYTES))
        if data["baseline"] != _FORMAT:
            raise ValueError(f"it has format {data['baseline']!r}, and this release reads {_FORMAT}")
        yield data
    except FileNotFoundError:
        raise SettingsError(f"{file}: there is no such baseline; --update-baseline writes one") from None
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"{file}: the baseline cannot be read: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise SettingsError(f"{file}: this is not a baseline") from None


def update(file: Path, change: Callable[[], dict[str, Any]]) -> None:
    """`change` reads the file anew and gives its new contents. No other update comes in between."""
    try:
        with turn_at(Path(os.path.realpath(file)).parent):
            write_whole(file, json.dumps(change(), indent=2) + "\n")
    except OSError as error:
        raise SettingsError(f"{file}: the baseline cannot be written: {error.strerror}") from None
