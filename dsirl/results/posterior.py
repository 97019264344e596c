"""`posterior`: Bayes' rule over a finite set of hypotheses (Chan, Critch and Dragan, 2021)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.special import entr, log_softmax, logsumexp

from dsirl.data import Grouping, Rows
from dsirl.inference import hypotheses as sets
from dsirl.models.base import BaseModel, check_model
from dsirl.models.choice import ChoiceLayers, Lapse
from dsirl.optimize.options import Options
from dsirl.results.base import Report, Result, interval, plain
from dsirl.results.fitting import pose
from dsirl.results.progress import Shown, showing_progress
from dsirl.solvers.status import Status

PerGroup = Float[np.ndarray, "groups"] | float
PerHypothesis = Float[np.ndarray, "*groups hypotheses"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior(Result):
    """The probability of each hypothesis. With `by`, each result gains a leading axis of groups.

    Attributes:
        hypotheses: Each parameter's values, along the first axis.
        labels: What to call each entry of each parameter.
        groups: The groups' labels; `None` for one posterior from all the data.
        log_prior: Normalised.
        log_likelihood: -inf for a hypothesis that has no plan.
        failed_plans: How many have none, by `Status`.
    """

    hypotheses: dict[str, np.ndarray]
    labels: list[str]
    groups: list[Any] | None
    log_prior: Float[np.ndarray, "hypotheses"]
    log_likelihood: PerHypothesis
    failed_plans: dict[Status, int]

    @property
    def log_probabilities(self) -> PerHypothesis:
        return log_softmax(self.log_prior + self.log_likelihood, axis=-1)

    @property
    def probabilities(self) -> PerHypothesis:
        return np.exp(self.log_probabilities)

    @property
    def log_evidence(self) -> PerGroup:
        """The log-probability of the data, averaged over the prior."""
        return plain(logsumexp(self.log_prior + self.log_likelihood, axis=-1))

    @property
    def entropy(self) -> PerGroup:
        """In nats."""
        return plain(entr(self.probabilities).sum(axis=-1))

    @property
    def mean(self) -> dict[str, Any]:
        chances = self.probabilities
        return {name: plain(np.tensordot(chances, values, 1)) for name, values in self.hypotheses.items()}

    @property
    def mode(self) -> dict[str, Any]:
        """The first of the most probable hypotheses."""
        best = self.log_probabilities.argmax(axis=-1)
        return {name: plain(values[best]) for name, values in self.hypotheses.items()}

    def log_loss(self, truth: Mapping[str, ArrayLike] | ArrayLike) -> PerGroup:
        """Minus the log-probability of the true hypothesis: its number, or its parameters; or one a group."""
        found = self.log_probabilities
        if isinstance(truth, Mapping):
            return plain(-logsumexp(np.where(self._matching(truth), found, -np.inf), axis=-1))
        numbers = np.asarray(truth)
        size = found.shape[-1]
        if (
            numbers.dtype.kind not in "iu"
            or numbers.shape not in ((), found.shape[:-1])
            or ((numbers < 0) | (numbers >= size)).any()
        ):
            raise ValueError(
                f"truth must be a dict of parameters, or a number below {size:,}, or one a group."
            )
        return plain(
            -np.take_along_axis(found, np.broadcast_to(numbers, found.shape[:-1])[..., None], -1)[..., 0]
        )

    def mutual_information(self) -> float:
        """The mean over groups of the divergence from the prior to the posterior, in nats.

        Where each group's truth was drawn from the prior, that is an unbiased estimate of the mutual
        information between the hypothesis and a group's choices.
        """
        chances = self.probabilities
        surprise = -chances @ np.where(np.isfinite(self.log_prior), self.log_prior, 0)
        return float(np.mean(surprise - entr(chances).sum(axis=-1)))

    def marginals(self) -> dict[str, tuple[Float[np.ndarray, "values"], Float[np.ndarray, "*groups values"]]]:
        """For each entry, its distinct values and their probabilities."""
        chances, found = self.probabilities, {}
        for label, column in zip(self.labels, self._entries().T, strict=True):
            values, places = np.unique(column, return_inverse=True)
            sums = [np.bincount(places, own) for own in np.atleast_2d(chances)]
            found[label] = values, np.reshape(sums, (*chances.shape[:-1], -1))
        return found

    def _entries(self) -> Float[np.ndarray, "hypotheses entries"]:
        return np.hstack([values.reshape(len(values), -1) for values in self.hypotheses.values()])

    def _matching(self, truth: Mapping[str, ArrayLike]) -> np.ndarray:
        if truth.keys() != self.hypotheses.keys():
            raise ValueError(f"truth has {list(truth)}; give it exactly {list(self.hypotheses)}.")
        same = np.ones(self.log_likelihood.shape, bool)
        for name, values in self.hypotheses.items():
            wanted = np.broadcast_to(truth[name], same.shape[:-1] + values.shape[1:])
            for entry in np.ndindex(values.shape[1:]):
                column = values[:, *entry]
                same &= np.isclose(column, wanted[..., *entry, None], 1e-7, 1e-12 * abs(column).max())
        if not same.any(axis=-1).all():
            raise ValueError("The truth is not among the hypotheses, so it has no log loss. Add it to them.")
        return same

    def _columns(self) -> dict[str, Any]:
        repeats, size = len(self.groups or [None]), len(self.log_prior)
        entries = dict(zip(self.labels, np.tile(self._entries(), (repeats, 1)).T, strict=True))
        own: dict[str, Any] = {
            "log_likelihood": self.log_likelihood.ravel(),
            "probability": self.probabilities.ravel(),
        }
        if self.groups is not None:
            own["group"] = [label for label in self.groups for _ in range(size)]
        return {f"{name} (parameter)" if name in own else name: it for name, it in entries.items()} | own

    def _report(self) -> Report:
        head = f"Posterior over {len(self.log_prior):,} hypotheses"
        notes = [
            f"{count:,} of them have no plan ({it.name}), and so probability 0."
            for it, count in self.failed_plans.items()
        ]
        if self.groups is not None:
            columns = self.groups, np.atleast_1d(self.entropy), self.probabilities.max(axis=1)
            rows = [
                [label, f"{entropy:.3f}", f"{top:.3f}"] for label, entropy, top in zip(*columns, strict=True)
            ]
            head += f", for each of {len(self.groups):,} groups"
            head += f"; mutual information {self.mutual_information():.3f} nats"
            return Report(head, ["group", ">entropy", ">greatest probability"], rows, notes)
        rows = []
        for label, (values, chances) in self.marginals().items():
            low, high = values[np.searchsorted(chances.cumsum(), [0.025, 0.975])]
            rows.append([label, f"{chances @ values:.6g}", interval(low, high)])
            if low == high and len(values) > 1:
                notes.append(
                    f"One value of {label} has nearly all the probability: the set is too coarse to say more."
                )
        head += f": entropy {self.entropy:.3f} nats, log evidence {self.log_evidence:.3f}"
        return Report(head, ["parameter", ">mean", "95% interval"], rows, notes)


def posterior(
    model: BaseModel,
    data: Rows,
    hypotheses: Mapping[str, ArrayLike] | None = None,
    *,
    grid: Mapping[str, ArrayLike] | int | None = None,
    prior: Float[ArrayLike, "hypotheses"] | None = None,
    lapse: float = 0.0,
    by: Grouping | None = None,
    progress: Shown = None,
) -> Posterior:
    """The exact posterior over a set of hypotheses, under any agent: a greedy one too.

    Args:
        model: A `Model` or a `Heuristic`.
        data: The choices.
        hypotheses: For each parameter, an array whose first axis runs over the hypotheses.
        grid: Instead, every combination: for each parameter its values, or how many to space between each
            entry's bounds; or one such number for all.
        prior: A weight for each hypothesis. By default the density of the parameters' priors, or even.
        lapse: The chance that a choice is uniform over the allowed actions, which makes any data possible.
        by: "episode" or "subject" for a separate posterior from each.
        progress: As for `fit`.

    Raises:
        ValueError: For bad input, or data that no hypothesis can explain.
    """
    check_model(model)
    if (hypotheses is None) == (grid is None):
        raise ValueError("Pass either `hypotheses`, an array for each parameter, or a `grid`.")
    values = sets.listed(model, hypotheses) if grid is None else sets.gridded(model, grid)
    if lapse != 0:
        model = dataclasses.replace(
            model, choice=[*ChoiceLayers.from_choice(model.choice).layers, Lapse(lapse)]
        )  # type: ignore[type-var]
    problem, _ = pose(model, data, Options(), noisy=False)
    log_prior = log_softmax(sets.log_priors(problem.objective, values, prior))
    with showing_progress(progress, "Planning") as watch:
        found = sets.weigh_all(problem.objective, problem.design, values, by, watch)

    failures = {
        Status(code): int(count) for code, count in enumerate(np.bincount(found.statuses)) if code and count
    }
    if found.statuses.all():
        raise ValueError(f"No hypothesis has a plan. {max(failures, key=lambda it: failures[it]).advice}")
    groups = None if by is None else data.groups(by)[0]
    mend = "To allow for slips, pass lapse=0.05, or give the agent a temperature."
    data.refuse(~found.is_possible, f"no hypothesis ever takes action {{action}} in state {{state}}. {mend}")
    if (unexplained := (found.log_likelihoods + log_prior == -np.inf).all(axis=1)).any():
        whose = "the data" if groups is None else f"{by} {groups[unexplained.argmax()]!r}"
        raise ValueError(f"No hypothesis can explain {whose}: each rules out one choice or another. {mend}")
    log_likelihood = found.log_likelihoods[0] if by is None else found.log_likelihoods
    return Posterior(values, model.labels, groups, log_prior, log_likelihood, failures)
