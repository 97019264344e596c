"""[agents]: each candidate's kind, and its numbers, which are fixed or free."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from dsirl import agents, biases
from dsirl.agents.dual import DualSystem
from dsirl.agents.numbers import DISCOUNT, FINITE, NON_NEGATIVE, POSITIVE_SHARE, REWARD, SHARE, Range
from dsirl.data.cells import choose_from
from dsirl.models import Habit, Lapse, Param, PartialReturn, Regret
from dsirl.models.preference import PreferenceModel
from dsirl.problems.sections import Section
from dsirl.problems.world import World

KINDS = ("Rational", "Soft", "Boltzmann", "Naive", "Sophisticated", "Committed", "QuasiHyperbolic")
BIASES = ("IllusionOfControl", "Optimism", "Prospect", "Extremal", "Hyperbolic", "Myopic")
JUDGES = {"Regret": Regret, "PartialReturn": PartialReturn}
LAYERS = {"habit": (Habit, FINITE), "lapse": (Lapse, SHARE)}
FREE = "free"
# The bounds of a free number that has none of its own. A discount of 1 has no plan unless episodes end.
BOUNDS = {
    DISCOUNT: (0.0, 0.999),
    SHARE: (0.0, 1.0),
    POSITIVE_SHARE: (0.001, 1.0),
    NON_NEGATIVE: (0.0, math.inf),
    FINITE: (-math.inf, math.inf),
}

Values = Mapping[str, Any]


class Candidate:
    """One agent of a problem file. Each of its numbers has a label: its key, or its name in [parameters].

    Attributes:
        params: The free numbers.
        values: The fixed numbers, and the free ones that have a `value` to plan and simulate with.
    """

    def __init__(self, section: Section, shared: Section) -> None:
        self.section, self._shared = section, shared
        self.params: dict[str, Param] = {}
        self.values: dict[str, float] = {}
        self._ranges: list[tuple[str, Range]] = []
        self.kind = getattr(agents, section.word("kind", KINDS))
        fields = {field.name: field for field in dataclasses.fields(self.kind)}
        section.allow("kind", *fields, *LAYERS, "judge", "scale")

        self.rewards: dict[str, dict[str, str]] = {}  # each feature's label
        self.numbers: dict[str, str] = {}
        for name, field in fields.items():
            if (allowed := field.metadata.get("range")) is REWARD:
                weights = section.section(name)
                self.rewards[name] = {it: self._number(weights, it, FINITE, f"{name}.{it}") for it in weights}
            elif allowed and (name in section or field.default is dataclasses.MISSING):
                self.numbers[name] = self._number(section, name, allowed, name)
            elif allowed and field.default is not None:
                default = Section(section.file, {name: field.default}, section.prefix)
                self.numbers[name] = self._number(default, name, allowed, name)
        self.options = {
            it: section.get(it, bool) for it in fields.keys() & {"anticipates_noise"} if it in section
        }
        listed = section.section("biases", default={})
        self.biases = [self._bias(listed, it) for it in listed]
        self.layers = {it: self._number(section, it, LAYERS[it][1], it) for it in LAYERS if it in section}
        self._judge = JUDGES.get(section.word("judge", JUDGES, default=None))
        self._scale = self._number(section, "scale", NON_NEGATIVE, "scale") if "scale" in section else None

    @property
    def has_two_systems(self) -> bool:
        return issubclass(self.kind, DualSystem)

    @property
    def features(self) -> list[str]:
        return [name for weights in self.rewards.values() for name in weights]

    def _bias(self, table: Section, key: str) -> tuple[Any, str]:
        kind = getattr(biases, table.match(key, key, BIASES))
        (field,) = dataclasses.fields(kind)
        return kind, self._number(table, key, field.metadata["range"], f"{kind.__name__}.{field.name}")

    def _number(self, section: Section, key: str, allowed: Range, label: str) -> str:
        """Take note of a number, and give its label."""
        value = section.get(key, float, str, dict)
        if isinstance(value, str) and value != FREE and section is not self._shared:
            if value not in self._shared:
                section.fail(
                    key,
                    f'is {value!r}. Give a number with no quotes, "free", {{ low = 0, high = 1 }}, or a name '
                    f"in [parameters]. {choose_from(value, [FREE, *self._shared])}",
                )
            return self._number(self._shared, value, allowed, value)
        if section is not self._shared and label in self._shared:
            section.fail(key, f'has the name of [parameters] {label}. To use that, write {key} = "{label}".')
        self._ranges.append((label, allowed))
        if isinstance(value, float):
            self.values[label] = _within(section, key, allowed)
        elif isinstance(value, str) and value != FREE:
            section.fail(
                key, f'is {value!r}. Give a number with no quotes, "free", or {{ low = 0, high = 1 }}.'
            )
        elif allowed not in BOUNDS:
            section.fail(
                key, "is a whole number, which cannot be fitted. List an agent for each value to compare."
            )
        else:
            self._free(Section(section.file, {}) if value == FREE else section.section(key), allowed, label)
        return label

    def _free(self, table: Section, allowed: Range, label: str) -> None:
        table.allow("low", "high", "start", "log", "value")
        given = {it: _within(table, it, allowed) for it in ("low", "high", "start", "value") if it in table}
        low, high = BOUNDS[allowed]
        if label in self.params:  # a shared parameter must suit each of its uses
            low, high = max(low, self.params[label].low), min(high, self.params[label].high)  # type: ignore[type-var, assignment]
        log = table.get("log", bool, default=False)
        with table.blamed():
            self.params[label] = Param(
                given.get("low", low), given.get("high", high), start=given.get("start"), log=log
            )
        self.values |= {label: given["value"]} if "value" in given else {}

    def maker(self, world: World) -> Callable[[Values], agents.Agent]:
        """From the values of the free numbers, and of any others, to the agent."""
        weighings = {}
        for name, weights in self.rewards.items():
            for feature in weights.keys() - world.features.keys():
                known = [*world.features, *world.spare]
                advice = choose_from(feature, known) if known else "Define it in [features]."
                self.section.fail(f"{name}.{feature}", f"is not a feature. {advice}")
            with self.section.blamed(name):
                weighings[name] = world.weighing(list(weights))

        def make_agent(params: Values) -> agents.Agent:
            values = {**self.values, **params}
            fields = {name: values[label] for name, label in self.numbers.items()}
            fields |= {
                name: weighings[name]([values[it] for it in own.values()])
                for name, own in self.rewards.items()
            }
            fields |= {"biases": [kind(values[label]) for kind, label in self.biases]} if self.biases else {}
            return self.kind(**fields, **self.options)

        return make_agent

    def choice(self, values: Values | None = None) -> list[Any]:
        """The choice layers: with these values, or else with the names of the free numbers."""
        return [LAYERS[name][0](self._given(label, values)) for name, label in self.layers.items()]

    def judge(self, values: Values | None = None) -> PreferenceModel:
        if self._judge is None:
            self.section.fail(
                "judge", 'is missing, and preferences need one. Choose "regret" or "partial return".'
            )
        return self._judge(1.0 if self._scale is None else self._given(self._scale, values))

    def _given(self, label: str, values: Values | None) -> Any:
        return values[label] if values else label if label in self.params else self.values[label]

    def settled(self, changes: Values) -> dict[str, float]:
        """A value for every number: from the changes, or else from the file."""
        labels = list(dict.fromkeys(label for label, _ in self._ranges))
        for label in changes.keys() - set(labels):
            self.section.fail("", f"has no number {label!r}. {choose_from(label, labels)}")
        values = self.values | {label: float(value) for label, value in changes.items()}
        if missing := [label for label in labels if label not in values]:
            self.section.fail(
                "",
                f"has no value for the free {', '.join(missing)}. Give each one, as in {{ low = 0, high = 2, "
                f"value = 1 }} or --set {missing[0]}=1; or take them from a saved fit.",
            )
        for label, allowed in self._ranges:
            if not allowed.contains(values[label]):
                self.section.fail("", f"cannot have {label} = {values[label]:g}. {allowed.mend}")
        return values


def _within(section: Section, key: str, allowed: Range) -> float:
    value = section.get(key, float)
    is_open = math.isinf(value) and key in ("low", "high") and value in BOUNDS.get(allowed, ())
    return value if is_open or allowed.contains(value) else section.fail(key, f"is {value:g}. {allowed.mend}")
