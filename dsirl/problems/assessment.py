"""`assess`: which of a problem's agents fits best, whether that takes two systems, and what stays unknown."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from dsirl.arrays import check_count
from dsirl.data import Demonstrations
from dsirl.data.vocabulary import quoted
from dsirl.problems.problem import Problem
from dsirl.results import Comparison, Fit, RatioTest, compare, dual_system_test
from dsirl.results.base import Report
from dsirl.results.estimate import describe_ridges
from dsirl.writing import check_not_input, replacing

CLEAR_LEAD = 6.0  # in BIC: odds of 20 to 1
LEVEL = 0.05


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """Print it for the comparison, the verdict and the best agent's estimates.

    Attributes:
        problem: What was assessed.
        comparison: Of its candidates, with their `fits`.
        best: The name of the one with the least BIC; `None` unless every fit converged.
        test: Of the best agent with one system against `best`, if that has two.
    """

    problem: Problem
    comparison: Comparison
    best: str | None
    test: RatioTest | None

    @property
    def fits(self) -> dict[str, Fit]:
        """From the best to the worst."""
        return {name: self.comparison.fits[name] for name in _ranked(self.comparison)}  # type: ignore[index]

    @property
    def rivals(self) -> list[str]:
        """The agents that the best does not clearly beat: by BIC, or on held-out data."""
        if self.best is None:
            return []
        table = self.comparison.to_frame().set_index("model")
        is_close = table["bic"] - table["bic"].min() < CLEAR_LEAD
        if self._is_worse_held_out(self.best):
            is_close[table["held_out_loss"].idxmin()] = True
        return [name for name in self.fits if name != self.best and is_close[name]]

    def _is_worse_held_out(self, name: str) -> bool:
        """Than the best on held-out data, by over two standard errors."""
        losses, number = self.comparison.held_out_loss[0], self.comparison.names.index(name)
        return bool(losses[number] - losses.min() > 2 * self.comparison.held_out_error[number])

    @property
    def two_systems(self) -> bool | None:
        """Whether the data favour two systems over one; `None` if that was not put to the test."""
        one, two = _by_systems(self.problem, list(self.fits))
        if self.best is None or not (one and two):
            return None
        if self.best in one:
            return False
        if self.test is None:
            return None
        # The dual-system agent was picked as the best of several, which share the level.
        return self.test.p_value <= LEVEL / len(two) and not set(one) & set(self.rivals)

    @property
    def verdict(self) -> list[str]:
        """In words."""
        if self.best is None:
            failed = ", ".join(name for name, fit in self.fits.items() if not fit.converged)
            return [
                f"NO VERDICT. These fits did not converge: {failed}. Allow more generations, or narrow the "
                "bounds."
            ]
        return [*self._lead(), *self._systems(), *self._conflicts()]

    def _lead(self) -> Iterator[str]:
        if len(self.fits) == 1:
            yield f"The only candidate is {self.best}, so there is nothing to compare."
            return
        first, second = np.sort(self.comparison.bic[0])[:2]
        lead = f"{self.best}, whose BIC is {second - first:,.1f} below that of {list(self.fits)[1]}"
        if self.rivals:
            rivals = ", ".join(self.rivals)
            yield f"No agent is clearly best. The first is {lead}; the data do not rule out {rivals}."
        else:
            yield f"The agent that fits best is {lead}."

    def _systems(self) -> Iterator[str]:
        one, two = _by_systems(self.problem, list(self.fits))
        if not (one and two):
            return
        if self.best in one:
            yield f"The data give no evidence of a second system: {two[0]} has no better BIC."
        elif self.test is None:
            yield f"Whether that takes two systems was not tested against {one[0]}."
        else:
            draws, as_large = len(self.test.null_statistics), self.test.as_large
            yield (
                f"The data {'favour' if self.two_systems else 'do not establish'} two systems over one: of "
                f"{draws} data sets drawn from the fit of {one[0]}, {as_large} favoured {self.best} as much "
                f"(p = {self.test.p_value:.2g})."
            )

    def _conflicts(self) -> Iterator[str]:
        """The features that the two systems surely value with opposite signs."""
        if self.best is None or not self.two_systems:
            return
        candidate, fit = self.problem.candidates[self.best], self.fits[self.best]
        ends = {label: (value, value) for label, value in candidate.values.items()}
        ends |= {row.parameter: (row.low, row.high) for row in fit.to_frame().itertuples()}

        def worth(label: str) -> str:
            low, high = ends[label]
            return f"{low:+.3g}" if low == high else f"{low:+.3g} to {high:+.3g}"

        impulse, judgement = candidate.rewards.values()
        for feature in (it for it in impulse if it in judgement):
            first, second = impulse[feature], judgement[feature]
            if (np.outer(np.sign(ends[first]), np.sign(ends[second])) < 0).all():
                yield (
                    f"The systems disagree about {feature}: the impulsive system 1 values it at "
                    f"{worth(first)}, and the patient system 2 at {worth(second)}."
                )

    @property
    def doubts(self) -> list[str]:
        """What the data cannot tell."""
        doubts = [f"Whether {self.best} or {name} is the better account." for name in self.rivals]
        for name in [self.best, *self.rivals] if self.best else []:
            fit = self.fits[name]
            doubts += [f"In {name}: {note}" for note in describe_ridges(fit.ridges)]
            if fit.at_bounds:
                doubts.append(
                    f"In {name}: {', '.join(fit.at_bounds)} stopped at a bound, and may lie beyond it."
                )
        for data in self.problem.data.tables():
            if isinstance(data, Demonstrations):
                doubts += _unvisited(self.problem, data)
        if not self.problem.data.has("subject"):
            doubts.append("The data name no subjects, so the intervals treat all rows as one person's.")
        return [
            *doubts,
            *self.problem.doubts,
            "The intervals take every fixed number as known. The best of these agents may still be wrong.",
        ]

    def to_frame(self) -> pd.DataFrame:
        """The comparison's."""
        return self.comparison.to_frame()

    def summary(self) -> str:
        parts = [self.comparison.summary(), Report("Verdict", notes=self.verdict).text()]
        if self.best is not None:
            parts.append(f"{Report(f'Estimates for {self.best}').text()}\n{self.fits[self.best].summary()}")
        return "\n\n".join([*parts, Report("What the data cannot tell", notes=self.doubts).text()])

    def __repr__(self) -> str:
        return self.summary()

    def to_html(self, path: str | os.PathLike) -> None:
        """Write one page that holds all its figures, whole or not at all."""
        from dsirl.problems.page import page

        check_not_input(path, self.problem.files)
        text = page(self)
        with replacing(path) as file:
            file.write(text.encode(errors="backslashreplace"))


def _unvisited(problem: Problem, data: Demonstrations) -> list[str]:
    unseen = np.setdiff1d(np.flatnonzero(~problem.mdp.terminal), data.states)
    if not len(unseen):
        return []
    names = ", ".join(quoted(state, problem.state_names) for state in unseen[:4]) + ", ..." * (
        len(unseen) > 4
    )
    return [
        f"No choice was seen in {len(unseen):,} of the states ({names}), so there the fit only extrapolates."
    ]


def _ranked(comparison: Comparison) -> list[str]:
    return [comparison.names[it] for it in np.argsort(comparison.bic[0], kind="stable")]


def _by_systems(problem: Problem, names: list[str]) -> tuple[list[str], list[str]]:
    two = [name for name in names if problem.candidates[name].has_two_systems]
    return [name for name in names if name not in two], two


def assess(
    problem: Problem, agents: Sequence[str] = (), *, folds: int | None = 5, draws: int = 99, **options: Any
) -> Assessment:
    """Compare a problem's agents on its data, and if the best has two systems, test it against one.

    Args:
        problem: From `read_problem`.
        agents: Which to compare; by default, all that have a free number.
        folds: For the held-out loss; `None` skips it, as does a lone agent.
        draws: For `dual_system_test`; 0 skips it.
        **options: Those of `fit`.
    """
    models = problem.models(agents)
    one, two = _by_systems(problem, list(models))
    if (
        check_count("draws", draws, least=0)
        and one
        and two
        and draws < (least := round(len(two) / LEVEL) - 1)
    ):
        raise ValueError(
            f"draws is {draws}, too few for the test ever to favour two systems; use {least} or more."
        )
    comparison = compare(models, problem.data, folds=folds if len(models) > 1 else None, **options)
    best = None if np.isnan(comparison.bic).any() else comparison.best()
    test = None
    if draws and one and best in two:
        simpler = _by_systems(problem, _ranked(comparison))[0][0]
        test = dual_system_test(models[simpler], models[best], problem.data, draws=draws, **options)
    return Assessment(problem, comparison, best, test)
