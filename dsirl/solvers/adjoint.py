"""The transpose of a linearised sweep, which reverse-mode derivatives iterate. Arrays here end in lanes.

Transposing a gather gives a scatter, which XLA does not fuse. For a population it pays to sort the
transitions by where they lead, so that each state gathers from a table of its predecessors instead.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsirl.arrays import PerState, Values, total
from dsirl.mdp import PerAction
from dsirl.mdp.storage import Successors
from dsirl.solvers.jacobian import Jacobian, add_local
from dsirl.solvers.loop import Sweep

MIN_LANES = 8  # to make up for the sorting
MAX_WIDTH = 32  # of the table, which is unrolled


def transposed_sweep(jacobian: Jacobian, lanes: int) -> Sweep:
    transitions = jacobian.transitions
    if not (
        lanes >= MIN_LANES
        and isinstance(transitions, Successors)
        and transitions.next_states.shape[-1] == 1
        and transitions.next_states.shape[0] * transitions.next_states.shape[1] <= MAX_WIDTH
    ):
        return lambda flows: jax.vjp(jacobian, flows)[1](flows)[0]

    columns = [
        [_Inflow(transitions, weight) for weight in column] for column in zip(*jacobian.weights, strict=True)
    ]

    def sweep(flows: Values) -> Values:
        arriving = tuple(
            total(inflow(flow) for inflow, flow in zip(column, flows, strict=True)) for column in columns
        )
        return (
            arriving if jacobian.own is None else add_local(arriving, zip(*jacobian.own, strict=True), flows)
        )

    return sweep


class _Inflow:
    """flow ↦ Σ weight(s, a) P(· | s, a) flow(s), over all s and a.

    The table is as wide as the mean number of predecessors. What a busier state has beyond that is
    scattered, a block at a time, so that a hub costs no more than its own transitions.
    """

    def __init__(self, transitions: Successors, weight: PerAction) -> None:
        successors, actions, self.states, _ = transitions.next_states.shape
        width = successors * actions
        self.probs = transitions.probs.reshape(width * self.states, -1)
        self.weights = jnp.concatenate(list(weight.parts))
        self.targets = transitions.next_states.ravel().astype(jnp.int32)

        order = jnp.argsort(self.targets).astype(jnp.int32)
        arrivals = jnp.bincount(self.targets, length=self.states)
        firsts = jnp.cumsum(arrivals) - arrivals
        self.table = [
            self._look_up(order.at[firsts + place].get(mode="clip"), place < arrivals)
            for place in range(width)
        ]
        beyond = jnp.arange(len(order)) - firsts[self.targets[order]] >= width
        self.overflow = order[jnp.flatnonzero(beyond, size=len(order))].reshape(width, self.states)
        self.overflowing = beyond.sum()

    def _look_up(
        self, edges: Int[Array, "states"], exist: Array
    ) -> tuple[Array, Float[Array, "states lanes"]]:
        """The state that each transition leaves, and its weight."""
        weights = self.probs[edges] * self.weights[edges % len(self.weights)]
        return (edges % self.states).astype(jnp.uint32), jnp.where(exist[:, None], weights, 0)

    def __call__(self, flow: PerState) -> PerState:
        def carried(sources: Array, weights: Array) -> PerState:
            return weights * flow.at[sources].get(mode="promise_in_bounds")

        def scatter(block: Int[Array, ""], inflow: PerState) -> PerState:
            edges = self.overflow[block]
            exist = block * self.states + jnp.arange(self.states) < self.overflowing
            return inflow.at[self.targets[edges]].add(carried(*self._look_up(edges, exist)))

        gathered = total(carried(*place) for place in self.table)
        return jax.lax.fori_loop(0, -(-self.overflowing // self.states), scatter, gathered)
