"""`DesignBuilder`: validate a data set against a model, and build its design."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from dsirl.data import Demonstrations, Preferences, Rows
from dsirl.data.columns import distinct, fill_masked
from dsirl.data.rows import Table
from dsirl.models.design import Design, DesignBlock
from dsirl.models.prediction import Covariates, TaskSpec

Indices = Int[np.ndarray, "num_block_rows"]


@dataclasses.dataclass(frozen=True)
class DesignBuilder:
    """Builds the design of any data set, for one model."""

    task_specs: dict[Hashable, TaskSpec]  # by label; the only key is None if the model has no tasks
    covariate_dtypes: dict[str, np.dtype]
    uses_previous_action: bool

    @property
    def task_labels(self) -> list[Hashable]:
        """In the order of the predictor's tasks."""
        return list(self.task_specs)

    def __call__(self, data: Rows) -> Design:
        choice_blocks: list[DesignBlock | None] = [None] * len(self.task_specs)
        has_preference_model = next(iter(self.task_specs.values())).encode_pairs is not None
        pair_blocks = choice_blocks if has_preference_model else []
        for table in data.tables():
            if isinstance(table, Demonstrations):
                choice_blocks = self._build_choice_blocks(table)
            elif not has_preference_model:
                raise ValueError(
                    "To fit preferences, give a Model a judge: judge=dsirl.Regret() or PartialReturn()."
                )
            else:
                pair_blocks = self._build_pair_blocks(table, len(data) - len(table))  # type: ignore[arg-type]
        return Design(data, (*choice_blocks, *pair_blocks))

    def _build_choice_blocks(self, data: Demonstrations) -> list[DesignBlock | None]:
        # Code 0 means that there is no previous action.
        previous_codes = data.previous_actions() + 1 if self.uses_previous_action else None

        def build_block(
            spec: TaskSpec, choices: Demonstrations, rows: Indices, x: Covariates, condition_indices: Indices
        ) -> DesignBlock:
            contexts, num_contexts = spec.index_rows(choices), spec.num_policy_rows
            if previous_codes is not None:
                # The previous action may belong to a task with more actions, and then cannot be repeated.
                codes = np.where(previous_codes[rows] > spec.num_actions, 0, previous_codes[rows])
                contexts = codes * spec.num_policy_rows + contexts
                num_contexts *= 1 + spec.num_actions
            return DesignBlock(rows, x, condition_indices, contexts, num_contexts, spec.num_actions)

        return self._build_blocks(data, build_block)

    def _build_pair_blocks(self, data: Preferences, row_offset: int) -> list[DesignBlock | None]:
        def build_block(
            spec: Any, pairs: Preferences, rows: Indices, x: Covariates, condition_indices: Indices
        ) -> DesignBlock:
            inputs = spec.encode_pairs(pairs, x, condition_indices)
            return DesignBlock(row_offset + rows, inputs, np.arange(len(rows)), np.zeros_like(rows), 1, 2)

        return self._build_blocks(data, build_block)

    def _build_blocks(self, data: Table, build_block: Callable[..., DesignBlock]) -> list[DesignBlock | None]:
        rows_by_task: dict = {None: np.arange(len(data))} if None in self.task_specs else data.rows_by("task")
        for label in rows_by_task.keys() - self.task_specs.keys():
            data.refuse(
                np.isin(np.arange(len(data)), rows_by_task[label]),
                f"the task is {label!r}, but the model has {list(self.task_specs)}. Use those.",
            )
        columns = self.cast_covariates(get_available_covariates(data))

        def build_task_block(spec: TaskSpec, rows: Indices) -> DesignBlock:
            x, condition_indices = {}, np.zeros(len(rows), int)
            if columns:
                unique_rows, condition_indices = distinct(column[rows] for column in columns.values())
                x = {name: column[rows[unique_rows]] for name, column in columns.items()}
            task_data = data if len(rows) == len(data) else data.select(rows)
            return build_block(spec, task_data, rows, x, condition_indices)

        return [
            build_task_block(spec, rows_by_task[label]) if label in rows_by_task else None
            for label, spec in self.task_specs.items()
        ]

    def cast_covariates(self, available: Covariates) -> Covariates:
        """Select the model's covariates, in the dtypes that it was traced with."""
        check_covariates(list(self.covariate_dtypes), available)
        columns = {
            name: np.array(fill_masked(available[name]), dtype)
            for name, dtype in self.covariate_dtypes.items()
        }
        if "state" in columns and (columns["state"] != available["state"]).any():
            raise ValueError(f"x['state'] is {available['state']!r}; pass an integer index.")
        return columns


def get_available_covariates(data: Table) -> Covariates:
    """All the columns that a model could request in x."""
    return data.covariates | ({"state": data.states} if isinstance(data, Demonstrations) else {})


def check_covariates(required: Sequence[str], available: Covariates) -> None:
    if missing := [name for name in required if name not in available]:
        if missing[0] == "state":
            raise ValueError(
                "A Heuristic is of choices in states. For preferences, use a Model with a judge."
            )
        raise ValueError(
            f"The model needs the covariate {missing[0]!r}, but got only "
            f"{sorted(available.keys() - {'state'})}. Pass it in `covariates`."
        )
