"""Scenarios, their names, and choosing among them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shapecheck.core.base.errors import SettingsError, suggestion
from shapecheck.sweep import configurations, schedules
from shapecheck.sweep.configurations import Features, limits_of
from shapecheck.sweep.engines import Engine
from shapecheck.sweep.schedules import Schedule


@dataclass(frozen=True)
class Scenario:
    features: Features
    schedule: Schedule

    @property
    def name(self) -> str:
        return f"{'+'.join(self.features)}/{self.schedule.name}"


def fixed(engine: Engine, source: Path) -> list[Scenario]:
    order = list(itertools.chain(*engine.factors(source)))
    found: list[Scenario] = []
    for at, family in enumerate(engine.families(source)):
        for unordered in configurations.pairwise(family, engine.allows):
            features = tuple(sorted(unordered, key=order.index))
            own = schedules.fixed(features, limits_of(features, engine.block_size))
            found += [Scenario(features, each) for each in own if at == 0 or _is_worth(each.name, features, engine)]
    return list(dict.fromkeys(found))


def _is_worth(schedule: str, features: Features, engine: Engine) -> bool:
    """Beyond the first family, where each costs more. Weights and adapters do not care how long a request is."""
    if any(map(configurations.OF_WEIGHTS.match, features)) or "decode-node" in features:
        return schedule in ("between-sizes", "joining")
    if schedule in ("sampled", "penalties", "drafts"):
        return not {*features}.isdisjoint(engine.samplers)
    return schedule not in ("block-edges", "random-0")


def explored(engine: Engine, among: list[Features], seed: int, each: int = 6) -> Iterator[list[Scenario]]:
    """Without end: some new random schedules for one configuration after another."""
    seeds = itertools.count(seed * 10**6 + 1)
    for features in itertools.cycle(among):
        limits = limits_of(features, engine.block_size)
        yield [Scenario(features, schedules.random_schedule(next(seeds), limits)) for _ in range(each)]


def named(name: str, engine: Engine, source: Path) -> Scenario:
    """Any allowed features, with a schedule of theirs, a random one or one that is spelt out."""
    words, _, schedule_name = name.partition("/")
    factors, given = engine.factors(source), words.split("+")
    known = [level for factor in factors for level in factor if level]
    for word in set(given) - set(known):
        raise SettingsError(f"{engine.name} has no feature {word!r}{suggestion(word, known, 0)}")
    features = tuple(level for factor in factors for level in [v for v in factor if v in given] or factor[:1] if level)
    if any(len(set(factor) & set(given)) > 1 for factor in factors) or not engine.allows(features):
        raise SettingsError(f"the features {words} do not go together")
    limits = limits_of(features, engine.block_size)
    own = {schedule.name: schedule for schedule in schedules.fixed(features, limits)}
    if not (schedule := own.get(schedule_name) or schedules.parse(schedule_name, limits)):
        raise SettingsError(f"{words} has no schedule {schedule_name!r}{suggestion(schedule_name, own, 0)}")
    return Scenario(features, schedule)


def matching(scenarios: list[Scenario], text: str) -> list[Scenario]:
    """As pytest's `-k`: a word matches any part of a name."""
    from _pytest.mark.expression import Expression

    try:
        expression = Expression.compile(text)
    except Exception as error:
        raise SettingsError(f"-k {text!r} is not an expression: {error}") from None

    def matches(name: str) -> bool:
        return expression.evaluate(lambda word, /, **_: word.lower() in name)

    return [scenario for scenario in scenarios if not text.strip() or matches(scenario.name)]


def chosen(
    engine: Engine, source: Path, names: Sequence[str], expression: str, shard: tuple[int, int]
) -> list[list[Scenario]]:
    """By configuration. A shard has whole ones, since each takes a start of the engine."""
    groups: dict[Features, list[Scenario]] = {}
    among = dict.fromkeys(named(name, engine, source) for name in names) or fixed(engine, source)
    for scenario in matching(list(among), expression):
        groups.setdefault(scenario.features, []).append(scenario)
    if not groups:
        raise SettingsError(f"no scenario matches -k {expression!r}; --list shows them")
    if shard[0] > len(groups):
        raise SettingsError(f"shard {shard[0]} of {shard[1]} has no scenario, as there are fewer configurations")
    return list(groups.values())[shard[0] - 1 :: shard[1]]
