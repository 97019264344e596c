"""`interventions`: which change would help the fitted agent, and would it want that change?"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from dsirl._utils.programs import bounded_jit
from dsirl._utils.tracing import TracedFunction, copy_to_numpy
from dsirl.changes import as_mask
from dsirl.data import Grouping
from dsirl.inference.intervals import check_level
from dsirl.inference.quantities import Outputs
from dsirl.inference.scenarios import MEASURES, Scenario, changed, measure_all
from dsirl.mdp import MDP
from dsirl.models.parameters import Vector
from dsirl.planning import solve
from dsirl.results.appraisal import IntervalMethod
from dsirl.results.base import Report, Result, interval
from dsirl.results.estimate import LEVEL, Fit

Change = Callable[[MDP, Any], tuple[MDP, Any]]
Table = Float[np.ndarray, "changes measures"]

UNCHANGED = "no change"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Interventions(Result):
    """The changes, and "no change", from the greatest gain to the least.

    Attributes:
        names: Theirs, in that order.
        measures: "welfare" and "gross_welfare", which are `Welfare`'s net and gross; the "gain" and
            "gross_gain" in those; "would_pay", the gain that the agent expects; and the watched visits.
        estimate, low, high: Each measure under each change, and its interval at `level`.
        identified: Whether the data determine it.
        policies: The fitted agent's under each change, by name.
    """

    names: list[Any]
    measures: list[Any]
    estimate: Table
    low: Table
    high: Table
    identified: np.ndarray
    level: float
    policies: dict[Any, np.ndarray]

    def __getitem__(self, name: Any) -> dict[Any, float]:
        """One change's estimates, by measure."""
        return dict(
            zip(self.measures, dict(zip(self.names, self.estimate.tolist(), strict=True))[name], strict=True)
        )

    def _columns(self) -> dict[str, Any]:
        return {
            "change": [name for name in self.names for _ in self.measures],
            "measure": self.measures * len(self.names),
            **{name: getattr(self, name).ravel() for name in ("estimate", "low", "high", "identified")},
        }

    def _report(self) -> Report:
        def cell(row: int, column: int) -> str:
            value, low, high = (it[row, column] for it in (self.estimate, self.low, self.high))
            return (
                f"{value:.3g} {interval(low, high)}{'' if self.identified[row, column] else ' ?'}"
                if low != high
                else f"{value:.3g}"
            )

        shown = [0, 2, 4, *range(len(MEASURES), len(self.measures))]
        rows = [[name, *(cell(row, column) for column in shown)] for row, name in enumerate(self.names)]
        notes = [
            "Welfare is system 2's value of the actual behaviour, after control costs; to_frame() also has "
            "it before them. The agent would pay what it expects to gain, if it chose in advance."
        ]
        notes += ["? The data do not identify this: only its interval means anything."] * (
            not self.identified[:, shown].all()
        )
        columns = [
            "change",
            "welfare",
            "gain",
            "would pay",
            *(f" {name}" for name in self.measures[len(MEASURES) :]),
        ]
        return Report(
            f"Changes by their gain in welfare, with {self.level:.0%} intervals", columns, rows, notes
        )


def interventions(
    fit: Fit,
    changes: Mapping[Any, Change | MDP | list[Change | MDP]],
    *,
    watch: Mapping[Any, ArrayLike] | None = None,
    x: Mapping[str, Any] | None = None,
    task: Hashable = None,
    level: float = LEVEL,
    method: IntervalMethod = "profile",
    by: Grouping | None = None,
    draws: int = 199,
    seed: int = 0,
) -> Interventions:
    """The fitted agent's behaviour and welfare under each change. Choice layers play no part.

    Args:
        fit: Of a `Model`.
        changes: By name, each one of `dsirl.changes`, a function (mdp, agent) -> (mdp, agent), a new MDP,
            or a list of those.
        watch: Sets of states by name, whose visits to count: in an episode, which for terminal states is the
            chance of ending there; or if no episode can end, the share of time in the long run.
        x, task: As for `fit.plan`.
        level, method, by, draws, seed: As for `fit.intervals`.
    """
    check_level(level)
    if not isinstance(changes, Mapping) or not changes or UNCHANGED in changes:
        raise ValueError(
            f"changes must be a dict by name, like {{'tax': Tax(states, 1)}}, without {UNCHANGED!r}."
        )
    if taken := set(watch or ()) & set(MEASURES):
        raise ValueError(f"watch has {min(taken)!r}, which is a measure already. Rename it.")
    changes, build, fitted = {UNCHANGED: [], **changes}, fit._builder(x, task), fit.build(x, task=task)
    policies = {name: _policy(name, change, *fitted) for name, change in changes.items()}
    mdp = fitted[0]
    watched = np.array([as_mask(f"watch[{name!r}]", it, mdp.n_states) for name, it in (watch or {}).items()])
    ends = bool(mdp.horizon or (mdp.to_sparse() @ mdp.terminal).any())

    def table(params: dict[str, Any]) -> Float[Array, "changes measures"]:
        return measure_all([changed(it, *build(params)) for it in changes.values()], watched, ends=ends)

    # The planner has 32-bit numbers of its own, which are no reason to drop every compiled program.
    with jax.enable_x64(True):
        traced = TracedFunction.as_is(table, {name: np.array(value) for name, value in fit.params.items()})
    space = fit._quantities(None, method).space

    def measure_resampled(point: Vector, seed: int, draw: int) -> np.ndarray:
        with jax.enable_x64(True):
            resampled = fit._builder(x, task, seed, draw)(space.decode(point))
            scenarios = copy_to_numpy([changed(it, *resampled) for it in changes.values()])
            return np.ravel(_measure_scenarios(scenarios, watched, ends))

    quantities = Outputs(space, traced, fit._estimate().point, measure_resampled)
    estimate = quantities.named(quantities(fit._estimate().point)[0])
    low, high = quantities.named(fit._appraisal.ends(quantities, level, method, by, draws, seed))
    order = np.argsort(-estimate[:, MEASURES.index("gain")], kind="stable")
    return Interventions(
        names=[list(changes)[it] for it in order],
        measures=[*MEASURES, *(watch or ())],
        estimate=estimate[order],
        low=low[order],
        high=high[order],
        identified=~quantities.named(fit._appraisal.loose(quantities))[order],
        level=level,
        policies=policies,
    )


@functools.partial(bounded_jit, static_argnums=2)
def _measure_scenarios(scenarios: list[Scenario], watched: np.ndarray, ends: bool) -> Array:
    return measure_all(scenarios, watched, ends=ends)


def _policy(name: Any, change: Any, mdp: MDP, agent: Any) -> np.ndarray:
    try:
        with jax.enable_x64(True):
            return np.asarray(solve(*changed(change, mdp, agent)).policy)
    except ValueError as error:
        raise ValueError(f"The change {name!r} does not work. {error}") from error
