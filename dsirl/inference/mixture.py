"""Subjects of several types, by expectation-maximization.

Given each subject's membership, a type's parameters are an ordinary fit to weighted counts. All starts take
their steps together, so that each type's fits are one batch.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp, softmax

from dsirl._utils.progress import ProgressCallback
from dsirl.inference.estimates import Estimate, FitTask, estimate_all
from dsirl.optimize.result import SAME_VALUE

Membership = Float[np.ndarray, "num_subjects num_types"]

MAX_STEPS, MAX_SEARCHES = 500, 5
TOLERANCE = 1e-5  # on the improvement of one step, in log-likelihood
# A subject is left out of a type that is less probable than this, and a type keeps at least this share.
NEGLIGIBLE = 1e-12


class MixtureState(NamedTuple):
    estimates: Sequence[Estimate]
    shares: Float[np.ndarray, "num_types"]
    membership: Membership
    log_likelihood: float
    converged: bool = False

    @property
    def objective_value(self) -> float:
        return self.log_likelihood + sum(estimate.prior.log_density for estimate in self.estimates)


class MixtureEM:
    def __init__(self, tasks: Sequence[FitTask], progress: ProgressCallback) -> None:
        self.tasks, self.progress = tasks, progress
        self.subjects, self.subject_of_row = tasks[0].design.data.groups("subject")

    def run(self, num_starts: int, seed: int) -> MixtureState:
        """The first start fits every type to everyone. Each other weights one subject for every type."""
        rng, shape = np.random.default_rng(seed), (len(self.subjects), len(self.tasks))
        memberships = [np.ones(shape)]
        for _ in range(num_starts - 1):
            memberships.append(np.full(shape, 1 / shape[0] ** 2))
            memberships[-1][rng.choice(shape[0], shape[1], replace=False), range(shape[1])] = 1

        even = np.full(shape[1], 1 / shape[1])
        states = [self._run_e_step(estimates, even) for estimates in self._run_m_steps(memberships)]
        best = max(self._iterate(states), key=lambda state: state.objective_value)
        # Local steps keep each type in its basin, so the end is checked by a global search for each.
        for _ in range(MAX_SEARCHES):
            (searched,) = self._run_m_steps([best.membership])
            (continued,) = self._run_m_steps([best.membership], [best.estimates])
            pairs = zip(searched, continued, strict=True)
            higher = [max(pair, key=lambda estimate: estimate.result.value) for pair in pairs]
            (rival,) = self._iterate([self._run_e_step(higher, best.shares)])
            if rival.objective_value < best.objective_value + SAME_VALUE:
                return rival._replace(converged=rival.converged and all(own.converged for own in searched))
            best = rival
        return best._replace(converged=False)

    def _iterate(self, states: list[MixtureState]) -> list[MixtureState]:
        for _ in range(MAX_STEPS):
            if not (running := {index: state for index, state in enumerate(states) if not state.converged}):
                break
            memberships = [state.membership for state in running.values()]
            updated = self._run_m_steps(memberships, [state.estimates for state in running.values()])
            for (index, before), estimates in zip(running.items(), updated, strict=True):
                after = self._run_e_step(estimates, np.maximum(before.membership.mean(axis=0), NEGLIGIBLE))
                states[index] = after._replace(
                    converged=after.objective_value < before.objective_value + TOLERANCE
                )
        return states

    def _run_m_steps(
        self, memberships: Sequence[Membership], previous: Sequence[Sequence[Estimate]] = ()
    ) -> list[Sequence[Estimate]]:
        """Each membership's estimates: by a global search, or by local optimization from the `previous`."""
        tasks = [
            task.with_counter(task.design.count_choices, weights[self.subject_of_row])
            for membership in memberships
            for task, weights in zip(
                self.tasks, np.where(membership < NEGLIGIBLE, 0, membership).T, strict=True
            )
        ]
        for index, estimate in enumerate(estimate for row in previous for estimate in row):
            tasks[index] = dataclasses.replace(tasks[index], start=estimate.point)
        estimates, num_types = estimate_all(tasks, self.progress), len(self.tasks)
        return [estimates[first : first + num_types] for first in range(0, len(estimates), num_types)]

    def _run_e_step(
        self, estimates: Sequence[Estimate], shares: Float[np.ndarray, "num_types"]
    ) -> MixtureState:
        if failed := [index for index, estimate in enumerate(estimates) if not estimate.exists]:
            raise ValueError(f"Model number {failed[0]} could not be fitted. Fit it alone to see why.")
        by_subject = [np.bincount(self.subject_of_row, own.compute_row_log_probs()) for own in estimates]
        joint = np.log(shares) + np.transpose(by_subject)
        return MixtureState(estimates, shares, softmax(joint, axis=1), logsumexp(joint, axis=1).sum())
