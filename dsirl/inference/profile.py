"""Profile likelihood: how far a quantity can move while the objective stays within a cutoff of its maximum.

A point of the profile maximizes the objective less a stiff penalty for missing a target value of the
quantity. So one optimizer serves parameters and functions of them, on kinks and at bounds. The search for an
endpoint moves the target until the drop from the maximum equals the cutoff.

Each search is a generator that yields a `Request` for a local optimization and is sent its result.
`run_searches` runs the current requests of all searches, of all data sets, as one batch of tasks.
"""

import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from dsirl.inference.curvature import Curvature, Matrix
from dsirl.inference.estimates import Estimate
from dsirl.inference.quantities import Outputs, Quantities
from dsirl.models.parameters import Vector
from dsirl.optimize.batch import BatchedObjective
from dsirl.optimize.local import run_fisher_scoring
from dsirl.optimize.objective import compute_parameter_range
from dsirl.optimize.tasks import LocalOptimum, Task

MAX_TARGETS, STEPS_PER_TARGET = 60, 24
INITIAL_PENALTY = 50  # in cutoffs
ACCURACY = 0.005  # of an endpoint, as a fraction of its distance from the estimate


class Request(NamedTuple):
    """Fields of a `Task`. The defaults only evaluate the start."""

    start: Vector
    max_steps: int = 0
    quantity: int = 0
    target: float = 0.0
    stiffness: float = 0.0
    incumbent: float = -np.inf
    min_step_length: float = 0.0


Result = TypeVar("Result")
Search = Generator[Request, LocalOptimum, Result]


def run_searches(
    batch: BatchedObjective, quantities: Quantities, searches: Sequence[Sequence[Search[Result]]]
) -> list[list[Result]]:
    """What each search returns. `searches` has a row for each data set of the batch."""
    measure = quantities if isinstance(quantities, Outputs) else None
    results: list[list[Any]] = [[None] * len(row) for row in searches]
    replies: dict[tuple[int, int], Any] = {
        (dataset, index): None for dataset, row in enumerate(searches) for index in range(len(row))
    }
    while replies:
        requests = {}
        for (dataset, index), reply in replies.items():
            try:
                requests[dataset, index] = searches[dataset][index].send(reply)
            except StopIteration as stop:
                results[dataset][index] = stop.value
        if not requests:
            break
        fields = Request(*zip(*requests.values(), strict=True))._asdict()
        tasks = Task.build(dataset=[dataset for dataset, _ in requests], **fields)
        optima = map(LocalOptimum._make, zip(*run_fisher_scoring(batch, tasks, measure), strict=True))
        replies = dict(zip(requests, optima, strict=True))
    return results


class ProfilePoint(NamedTuple):
    point: Vector
    objective_value: float
    information: Matrix
    value: float  # of the quantity, with the sign that makes it increase away from the estimate
    gradient: Vector


class Region:
    """The points around one estimate whose objective values are known. All of its searches share them."""

    def __init__(self, estimate: Estimate) -> None:
        self.space, self.maximum = estimate.objective.space, estimate.result
        point, value = estimate.point, estimate.result.value
        self.known = [(point, value), *zip(self.maximum.local_points, self.maximum.local_values, strict=True)]
        self.evaluations = {point.tobytes(): (value, self.maximum.information)}

    def evaluate(self, point: Vector) -> Search[tuple[float, Matrix]]:
        """The objective's value and information, at a point that several searches may start from."""
        if point.tobytes() not in self.evaluations:
            result = yield Request(point)
            self.evaluations[point.tobytes()] = result.value, result.information
        return self.evaluations[point.tobytes()]

    def list_points_within(self, cutoff: float) -> list[Vector]:
        return [point for point, value in self.known if value >= self.maximum.value - cutoff]


@dataclasses.dataclass
class EndpointSearch:
    """The search for one end of one interval."""

    region: Region
    measure_all: Callable[[bytes], tuple[np.ndarray, np.ndarray]]
    quantity: int
    sign: int
    cutoff: float
    max_distance: float  # in ranges; an interval that reaches beyond it is infinite

    @classmethod
    def build_all(
        cls, region: Region, quantities: Quantities, cutoffs: Float[np.ndarray, "quantities"]
    ) -> list["EndpointSearch"]:
        """For the lower ends of all the quantities, and then for the upper ones."""
        measure_all = functools.lru_cache(4096)(lambda key: quantities(np.frombuffer(key)))
        return [
            cls(region, measure_all, index, sign, cutoffs[index], quantities.far[index])
            for sign in (-1, 1)
            for index in range(len(quantities))
        ]

    def __post_init__(self) -> None:
        self.origin, gradient = self.measure(self.region.maximum.point)
        self.range = _compute_range(self.region.maximum.point, gradient)
        self.end = -np.inf
        self.end_point: Vector
        self.inside: ProfilePoint  # the farthest point within the cutoff

    def measure(self, point: Vector) -> tuple[float, Vector]:
        """The signed quantity and its gradient."""
        values, jacobian = self.measure_all(point.tobytes())
        return self.sign * values[self.quantity], self.sign * jacobian[self.quantity]

    def compute_depth(self, at: ProfilePoint) -> float:
        """The root of the drop over the cutoff, which is linear in the value for a quadratic objective."""
        drop = self.region.maximum.value - at.objective_value
        return np.sqrt(max(drop, 0) / self.cutoff) if np.isfinite(drop + at.value) else np.inf

    def start_at(self, point: Vector) -> Search[ProfilePoint]:
        self.inside = ProfilePoint(point, *(yield from self.region.evaluate(point)), *self.measure(point))
        return self.inside

    def find_farthest_known(self) -> Vector:
        points = self.region.list_points_within(self.cutoff)
        return points[np.fmax([self.measure(point)[0] for point in points], -np.inf).argmax()]

    def is_overtaken(self) -> bool:
        """Whether another search has found a point well beyond this one's end."""
        return self.measure(self.find_farthest_known())[0] > self.end + ACCURACY * abs(self.end - self.origin)

    def maximize_penalized(self, start: ProfilePoint, step: float) -> Search[tuple[ProfilePoint, bool]]:
        """The profile's point at about `step` beyond `start`, and whether it is a verified maximum."""
        result = yield Request(
            start.point,
            max_steps=STEPS_PER_TARGET + len(start.point),
            quantity=self.quantity,
            target=self.sign * (start.value + step),
            stiffness=2 * INITIAL_PENALTY * self.cutoff / step**2,
            incumbent=self.region.maximum.value - self.cutoff,
            min_step_length=ACCURACY * step / _compute_range(start.point, start.gradient),
        )
        reached = ProfilePoint(result.point, result.value, result.information, *self.measure(result.point))
        if self.compute_depth(reached) <= 1 and reached.value > self.inside.value:
            self.inside = reached
        return reached, result.is_maximum

    def find_end(self) -> Search[None]:
        yield from self.start_at(self.find_farthest_known())
        self.end, self.end_point = yield from self._search_outward()
        point, objective_value, information, *_ = self.inside
        self.region.known.append((point, objective_value))
        self.region.evaluations[point.tobytes()] = objective_value, information

    def _search_outward(self) -> Search[tuple[float, Vector]]:
        outside: tuple[float, float] | None = None  # the nearest value known to lie beyond, and its depth
        step, discontinuity = self._choose_first_step(), -np.inf
        for _ in range(MAX_TARGETS):
            start = self.inside
            if self._is_blocked(start) or not step > 0:
                return start.value, start.point
            reached, is_maximum = yield from self.maximize_penalized(start, step)
            distance, depth = self.inside.value - self.origin, self.compute_depth(reached)
            if distance > self.max_distance * (self.range or np.inf):
                return np.inf, self.inside.point
            if is_maximum and abs(depth - 1) < ACCURACY / 2:
                return max(reached.value, self.inside.value), reached.point

            if depth > 1:
                outside = reached.value, depth
            elif reached.value < start.value + step / 2:
                outside = self.inside.value, np.inf
            elif outside and outside[0] < self.inside.value:
                outside = None

            # The distance from an estimate that has diverged is no scale for its near end.
            negligible = ACCURACY * min(
                distance, _compute_range(self.inside.point, self.inside.gradient) / 10
            )
            inside_depth = self.compute_depth(self.inside)
            if outside is None:
                step = self._extrapolate_step(start)
            elif (gap := outside[0] - self.inside.value) > negligible:
                fraction = (1 - inside_depth) / (outside[1] - inside_depth)
                # A step that falls well short shows that the depth is far from linear.
                step = gap * np.clip(fraction, 0.5 if depth < 0.9 else 0.05, 0.98)
            elif inside_depth > 1 - 10 * ACCURACY or self.inside.value <= discontinuity + negligible:
                return self.inside.value, self.inside.point
            else:
                # A discontinuity well within the cutoff. It may be a stalled optimizer, or a narrow gap.
                outside, discontinuity = None, self.inside.value
                step = max(distance / 2, ACCURACY * self.range)
        return np.inf if outside is None else outside[0], self.inside.point

    def _choose_first_step(self) -> float:
        at = self.inside
        if not np.isfinite(at.information).all():
            return 0.0
        standard_error = np.sqrt(Curvature(at.point, at.information).variance(at.gradient))
        room = np.sqrt(2 * self.cutoff) * max(1 - self.compute_depth(at), 0.05)
        return min(room * standard_error, _compute_range(at.point, at.gradient) / 4)

    def _extrapolate_step(self, start: ProfilePoint) -> float:
        """By the secant through the last two points inside, within limits."""
        distance, depth = self.inside.value - self.origin, self.compute_depth(self.inside)
        longest = distance * (3 if distance > self.range else 1)
        rise = max(depth - self.compute_depth(start), 1e-12)
        secant = (1 - depth) * (self.inside.value - start.value) / rise
        return float(min(max(secant, ACCURACY / 10 * distance), longest))

    def _is_blocked(self, at: ProfilePoint) -> bool:
        """Whether the bounds leave no way to increase the quantity."""
        space = self.region.space
        room = np.where(at.gradient > 0, space.high - at.point, at.point - space.low)
        return not (np.isfinite(at.gradient).all() and at.gradient[room > 0].any())

    def evaluate_end(self) -> Search[LocalOptimum]:
        """The objective and its derivatives where `find_end` stopped."""
        return (yield Request(self.end_point))

    def trace_curve(self, end: float, num_points: int) -> Search[list[tuple[float, float]]]:
        """Values from the estimate's to `end`, and the profile at each."""
        reached = yield from self.start_at(self.region.maximum.point)
        curve = [(reached.value, reached.objective_value)]
        for target in np.linspace(self.origin, end, num_points + 1)[1:]:
            if self._is_blocked(reached) or target <= reached.value:
                break
            reached, _ = yield from self.maximize_penalized(reached, target - reached.value)
            curve.append((reached.value, reached.objective_value))
        return curve


def _compute_range(point: Vector, gradient: Vector) -> float:
    """How far a quantity moves when the parameters cross their range."""
    return float(np.linalg.norm(gradient * compute_parameter_range(point)))
