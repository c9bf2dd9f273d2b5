"""Prints the list of the built-in packs' contracts, which spares a process the import of most."""

import importlib
import json
import sys
import traceback

from shapecheck.core.contracts import conventions, loading, registry


def importing():
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame.f_globals["__name__"] for frame in frames if frame.f_code.co_name == "<module>")


def listing():
    """In a process that has not loaded the packs."""
    declarers, with_conventions = {}, []
    registry.listeners.append(lambda: declarers.setdefault(list(registry.declared.values())[-1], importing()))
    importlib.import_module(loading.GROUP)
    for name in (modules := loading.modules_of(loading.GROUP)):
        count = len(conventions.CONVENTIONS)
        importlib.import_module(name)
        with_conventions += [name] * (len(conventions.CONVENTIONS) > count)
    rows = [[declarers[each], each.module, each.guarded, *each.spellings] for each in registry.declared.values()]
    return {"contracts": rows, "conventions": with_conventions, "modules": modules}


if __name__ == "__main__":
    parts = [f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for name, rows in listing().items()]
    print("{" + ",\n".join(parts) + "}")
