"""New data from a fitted model, in the design of the old: the same subjects, tasks, covariates and starts."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Int
from scipy import sparse

from dsirl.arrays import total
from dsirl.data import Demonstrations, Preferences
from dsirl.inference.estimates import Estimate
from dsirl.mdp import MDP
from dsirl.models.design_builder import DesignBuilder
from dsirl.models.planning_task import PlanningTask
from dsirl.planning.simulation import sampler

Rows = Int[np.ndarray, "rows"]


class Replicator:
    """Choices are played again. Pairs keep their segments, and are judged again, with no ties."""

    def __init__(self, estimate: Estimate, build_design: DesignBuilder) -> None:
        design, chances = estimate.task.design, np.exp(estimate.compute_log_probs())
        self.tables = design.data.tables()
        if isinstance(self.tables[0], Demonstrations):
            self.player = _Player(estimate, self.tables[0], chances, build_design)
        if isinstance(self.tables[-1], Preferences):
            self.odds = chances[design.contexts[-len(self.tables[-1]) :], 1]

    def draw(self, random: np.random.Generator) -> Any:
        def again(table: Any) -> Any:
            if isinstance(table, Demonstrations):
                return self.player.draw(random)
            return dataclasses.replace(table, labels=1.0 * (random.random(len(table)) < self.odds))

        return total(map(again, self.tables))


class _Player:
    """Each episode is played again from its first state. Independent rows keep their states.

    An episode that was cut short keeps its length. One that may have ended by itself runs until it ends,
    or is as long as the longest. A step's covariates are those of the same step before, or of the last.
    """

    def __init__(
        self, estimate: Estimate, data: Demonstrations, chances: np.ndarray, build_design: DesignBuilder
    ) -> None:
        design = estimate.task.design
        tasks = list(map(estimate.objective.predictor.get_task, range(len(build_design.task_specs))))
        uses_previous_action = build_design.uses_previous_action
        self.data, self.choose = data, sampler(sparse.csr_array(chances))
        self.moves = data.episodes is not None and isinstance(tasks[0], PlanningTask)

        self.order, begins = data.runs()
        self.firsts = np.flatnonzero(begins | (not (self.moves or uses_previous_action)))
        self.lengths = self.limits = np.diff(self.firsts, append=len(data))

        # For each row: its condition's first situation, its cell, and the stride of the previous action.
        self.origin, self.cell, self.stride, self.actions = np.zeros((4, len(data)), int)
        for block in filter(None, design.blocks[: len(tasks)]):
            cells = block.contexts_per_condition // (1 + block.num_actions * uses_previous_action)
            self.origin[block.rows] = design.contexts[block.rows] - block.context_indices
            self.cell[block.rows], self.stride[block.rows] = (
                block.context_indices % cells,
                cells * uses_previous_action,
            )
            self.actions[block.rows] = block.num_actions
        self.moves &= bool(self.lengths.max() > 1)
        if self.moves:
            self._learn_dynamics(estimate, tasks)

    def _learn_dynamics(self, estimate: Estimate, tasks: list[Any]) -> None:
        """Stack every MDP's transitions. A row of the data then needs only the first row of its own."""
        params = estimate.objective.space.decode(estimate.point)
        mdps: list[MDP] = []
        self.world = np.zeros(len(self.data), int)
        for task, block in zip(tasks, estimate.task.design.blocks, strict=False):
            if block is not None:
                varies = not isinstance(task.dynamics, MDP)
                self.world[block.rows] = len(mdps) + block.condition_indices * varies
                for condition in range(block.num_conditions if varies else 1):
                    with jax.enable_x64(True):
                        mdp, _ = task.build(
                            params, {name: it[condition] for name, it in block.inputs.items()}
                        )
                    mdps.append(jax.tree.map(np.array, mdp))

        transitions = sparse.block_diag([mdp.to_sparse() for mdp in mdps], format="csr")
        self.move, self.terminal = sampler(transitions), np.concatenate([mdp.terminal for mdp in mdps])
        self.first_state = np.cumsum([0] + [mdp.n_states for mdp in mdps])
        self.first_pair = np.cumsum([0] + [mdp.n_states * mdp.n_actions for mdp in mdps])
        # Zero where time does not matter.
        self.time_stride = np.array([mdp.n_states * bool(mdp.horizon) for mdp in mdps])

        last = self.order[self.firsts + self.lengths - 1]
        ending = transitions @ self.terminal.astype(float)
        may_have_ended = ending[self._pairs(last, self.data.states[last], self.data.actions[last])] > 0
        self.limits = np.where(may_have_ended, self.lengths.max(), self.lengths)
        first = self.order[self.firsts]
        horizons = np.array([mdp.horizon or np.iinfo(int).max for mdp in mdps])[self.world[first]]
        self.limits = np.minimum(self.limits, horizons - self._times(first))

    def _pairs(self, rows: Rows, states: Rows, actions: Rows) -> Rows:
        return self.first_pair[self.world[rows]] + states * self.actions[rows] + actions

    def _times(self, rows: Rows) -> Rows:
        stride = self.time_stride[self.world[rows]]
        return self.cell[rows] // np.maximum(stride, 1) * (stride > 0)

    def draw(self, random: np.random.Generator) -> Demonstrations:
        running, first = np.arange(len(self.firsts)), self.order[self.firsts]
        states, previous = self.data.states[first], np.full(len(running), -1)
        steps: list[np.ndarray] = []
        while len(running):
            step = len(steps)
            rows = self.order[self.firsts[running] + np.minimum(step, self.lengths[running] - 1)]
            cells = self.cell[rows]
            if self.moves:
                cells = (self._times(first[running]) + step) * self.time_stride[self.world[rows]] + states
            else:
                states = self.data.states[rows]
            before = np.where(previous < self.actions[rows], previous + 1, 0)
            previous = self.choose(self.origin[rows] + before * self.stride[rows] + cells, random)
            steps.append(np.stack([running, np.full_like(rows, step), rows, states, previous]))

            goes_on = step + 1 < self.limits[running]
            if self.moves:
                reached = self.move(self._pairs(rows, states, previous), random)
                states, goes_on = (
                    reached - self.first_state[self.world[rows]],
                    goes_on & ~self.terminal[reached],
                )
            running, states, previous = running[goes_on], states[goes_on], previous[goes_on]

        drawn = np.concatenate(steps, axis=1)
        run, step, rows, states, actions = drawn[:, np.argsort(drawn[2], kind="stable")]
        replica = dataclasses.replace(
            self.data.select(rows), states=states, actions=actions, next_states=None
        )
        if self.moves and self.data.times is not None:
            return dataclasses.replace(replica, times=self.data.times[first[run]] + step)
        return replica
