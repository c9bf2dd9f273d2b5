"""Finds the rules whose messages a log holds."""

import re
import string
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import click

from shapecheck.cli.catalogue import Entry, examples

_CODE = re.compile(r"[a-z]{0,2}\d{4,}")
_OPERATOR = re.compile(r"aclnn([a-z\d]+?)(?:v\d+)?(?:getworkspacesize)?")
_SEPARATORS = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))
_CHUNK = 2**23
_VARYING = 300  # The characters that `...` may stand for.


class Match(NamedTuple):
    """`seen` is the text that matched. Without a `phrase` that is only an error code, which many rules share."""

    name: str
    seen: str
    phrase: int
    names_kernel: bool


def _words(text: str) -> set[str]:
    return set(text.translate(_SEPARATORS).split())


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHUNK) + 1 or len(text)
        yield text[start:end]
        start = end


def _find(message: str, text: str, words: set[str]) -> re.Match[str] | None:
    """A word beside `...` may be a part of a longer one. The others rule out most messages without a search."""
    if not _words(re.sub(r"\w*\.\.\.\w*", " ", message)) <= words:
        return None
    parts = [r"\s+".join(map(re.escape, part.split())) for part in message.split("...")]
    found = re.finditer(f".{{0,{_VARYING}}}?".join(parts) + r"(?!\w)" * message[-1].isalnum(), text)
    return next((each for each in found if not text[each.start() - 1 : each.start()].isalnum()), None)


def _bare(name: str) -> str:
    """`torch_npu.npu_rms_norm` and `aclnnRmsNormV2` have this in common."""
    return re.sub(r"^_?npu|_v\d+$|_", "", name.rpartition(".")[2].lower())


def matches(log: str, entries: Mapping[str, Entry]) -> list[Match]:
    """The best comes first. Error codes count only where no phrase does, and not for another operator's kernels."""
    wanted = {name: [*entry.rule.messages, f"error[{name}]", f"warning[{name}]"] for name, entry in entries.items()}
    left, seen, named = (
        {message for messages in wanted.values() for message in messages if message},
        dict[str, str](),
        set[str](),
    )
    kernels = {user.rpartition(".")[2].lower() for entry in entries.values() for user in entry.users if "." in user}
    operators = set[str]()
    for chunk in map(click.unstyle, _chunks(log)):
        words = _words(text := chunk.lower())
        named.update(map(_bare, kernels & words))
        operators.update(found[1] for word in words if word[:5] == "aclnn" and (found := _OPERATOR.fullmatch(word)))
        for message in left - seen.keys():
            if found := _find(message.lower(), text, words):
                seen[message] = (chunk if len(chunk) == len(text) else text)[slice(*found.span())]

    def phrase(message: str) -> int:
        return 0 if _CODE.fullmatch(message.lower()) else len(message.replace("...", ""))

    every = [
        Match(name, seen[best], phrase(best), not (operators or named).isdisjoint(map(_bare, entries[name].users)))
        for name, messages in wanted.items()
        if (best := max(seen.keys() & messages, key=lambda message: (phrase(message), message), default=None))
    ]
    kept = [each for each in every if each.phrase] or [each for each in every if each.names_kernel]

    def rank(each: Match) -> tuple[object, ...]:
        reports = examples().get(each.name, {}).get("reports", ())
        return not each.names_kernel, -each.phrase, entries[each.name].rule.level, -len(reports), each.name

    return sorted(kept or ([] if operators else every), key=rank)
