"""`Problem`: what a problem file describes, as the library's own objects."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsirl.agents import Agent
from dsirl.arrays import total
from dsirl.data import Demonstrations, Preferences, Rows
from dsirl.data.cells import choose_from
from dsirl.data.files import WORKBOOKS
from dsirl.data.vocabulary import quoted
from dsirl.inputs import expand_path
from dsirl.mdp import MDP
from dsirl.models import Model
from dsirl.models.parameters import ParameterSpace
from dsirl.planning import PlanningError, solve
from dsirl.planning.checked import check_agent
from dsirl.problems import simulation
from dsirl.problems.candidates import Candidate
from dsirl.problems.environments import read_world
from dsirl.problems.plans import NamedPlan
from dsirl.problems.records import Choices, Pairs, Records
from dsirl.problems.sections import Section

Values = Mapping[str, float] | None


class Problem:
    """Get one from `read_problem`. Where an agent's name is left out, the file must have only one.

    Attributes:
        path: The problem file.
        files: That, and every file that it names.
        mdp: The dynamics.
        state_names, action_names: In the order of their numbers.
        agents: The candidates' names.
        doubts: In words, what was assumed in building the environment.
    """

    def __init__(self, top: Section, choices: Path | None, preferences: Path | None) -> None:
        top.allow("environment", "features", "parameters", "agents", "choices", "preferences")
        listed, shared = top.section("agents"), top.section("parameters", default={})
        self.candidates = {name: Candidate(listed.section(name), shared) for name in listed}
        if not self.candidates:
            top.fail("agents", "is empty. Add one, such as [agents.rational].")
        for name in shared:
            if not any(name in it.values or name in it.params for it in self.candidates.values()):
                shared.fail(name, f'is used by no agent. Write "{name}" in place of a number, or remove it.')

        increments = top.section("environment").entries.get("increments")
        self._records: dict[str, Records] = {}
        if choices or "choices" in top:
            column = increments if isinstance(increments, str) else None
            self._records["choices"] = Choices(top.section("choices", default={}), choices, column)
        if preferences or "preferences" in top:
            self._records["preferences"] = Pairs(top.section("preferences", default={}), preferences)

        wanted = dict.fromkeys(name for it in self.candidates.values() for name in it.features)
        self.world = read_world(top, self._records.get("choices"), wanted)  # type: ignore[arg-type]
        self._makers = {name: it.maker(self.world) for name, it in self.candidates.items()}
        self._models: dict[str, Model] = {}

        self.path, self.agents, self.doubts = top.file, list(self.candidates), self.world.doubts
        self.files = [top.file, *top.named_files(), *(it.path for it in self._records.values())]
        self.mdp, self.state_names, self.action_names = self.world.mdp, self.world.states, self.world.actions

    def __repr__(self) -> str:
        return f"Problem({str(self.path)!r}, {self.mdp!r}, agents {self.agents})"

    @functools.cached_property
    def _tables(self) -> dict[str, Any]:
        if not self._records:
            raise ValueError(
                f'{self.path} names no data. Add [choices] or [preferences], with file = "data.csv".'
            )
        check = functools.partial(_checked, self.mdp)
        return {
            kind: it.read(self.state_names, self.action_names, check) for kind, it in self._records.items()
        }

    @property
    def data(self) -> Rows:
        """The choices, the preferences or both, checked against the environment."""
        return total(self._tables.values())

    @property
    def accounts(self) -> list[str]:
        """In words, what became of the rows of each file of data; and the size of the environment."""
        mdp, ends = self.mdp, np.count_nonzero(self.mdp.terminal)
        size = (
            f"The environment has {mdp.n_states:,} states ({ends:,} terminal) and {mdp.n_actions:,} actions"
        )
        forbidden = np.count_nonzero(~mdp.allowed)
        size += f"; pairs of those that are not allowed: {forbidden:,}." if forbidden else "."
        return [*(self._records[kind].account(data) for kind, data in self._tables.items()), size]

    @property
    def has_only_preferences(self) -> bool:
        return list(self._records) == ["preferences"]

    def _name(self, name: str | None) -> str:
        if name is None and len(self.agents) > 1:
            raise ValueError(f"{self.path} has several agents, so name one. {choose_from('', self.agents)}")
        if name is not None and name not in self.agents:
            raise ValueError(f"{self.path} has no agent {name!r}. {choose_from(name, self.agents)}")
        return name or self.agents[0]

    def model(self, name: str | None = None) -> Model:
        """A candidate, as `dsirl.fit` takes it."""
        if (name := self._name(name)) not in self._models:
            self._models[name] = self._model(self.candidates[name], self._makers[name])
        return self._models[name]

    def models(self, names: Sequence[str] = ()) -> dict[str, Model]:
        """These candidates; by default, all that have a free number."""
        names = names or [name for name, it in self.candidates.items() if it.params] or self.agents
        return {name: self.model(name) for name in names}

    def _model(self, candidate: Candidate, make_agent: Callable[..., Agent]) -> Model:
        if not candidate.params:
            candidate.section.fail(
                "", 'has nothing to fit. Write "free" or { low = 0, high = 1 } for a number.'
            )
        space = ParameterSpace.from_params(candidate.params)
        with candidate.section.blamed():
            check_agent(self.mdp, agent := make_agent(space.decode(space.start)))
        if "choices" in self._records and "lapse" not in candidate.layers and agent.temperature == 0:  # type: ignore[attr-defined]
            candidate.section.fail(
                "temperature",
                "is 0, so one choice that is not the very best would be impossible. Set it above 0, as in "
                "temperature = 1; or allow for slips, as in lapse = 0.05.",
            )
        judge = candidate.judge() if "preferences" in self._records else None
        return Model(self.mdp, make_agent, candidate.params, choice=candidate.choice() or None, judge=judge)

    def agent(self, name: str | None = None, values: Values = None) -> Agent:
        """A candidate, with these values for some of its numbers, and the file's for the others."""
        candidate = self.candidates[name := self._name(name)]
        settled = candidate.settled(values or {})
        with candidate.section.blamed():
            check_agent(self.mdp, agent := self._makers[name](settled))
        return agent

    def plan(self, name: str | None = None, values: Values = None) -> NamedPlan:
        """That agent's plan, or a `PlanningError`."""
        agent, name = self.agent(name, values), self._name(name)
        try:
            plan = solve(self.mdp, agent)
        except PlanningError as error:
            place = f" It happens from state {quoted(error.culprit, self.state_names)}." * (
                error.culprit >= 0
            )
            message = f"The agent {name!r} has no plan. {error.status.advice}{place}"
            raise PlanningError(message, error.status, error.culprit) from error
        return NamedPlan(name, self.candidates[name].settled(values or {}), plan, self.world)

    def simulate(
        self,
        name: str | None = None,
        values: Values = None,
        *,
        episodes: int = 1000,
        max_steps: int | None = None,
        seed: int = 0,
    ) -> Demonstrations:
        """That agent's choices, with its lapses and its habit."""
        found = self.plan(name, values)
        layers = self.candidates[found.agent].choice(found.values)
        return self._named(simulation.choices(self.mdp, found.plan, layers, episodes, max_steps, seed))

    def simulate_preferences(
        self,
        name: str | None = None,
        values: Values = None,
        *,
        pairs: int = 1000,
        steps: int = 3,
        seed: int = 0,
    ) -> Preferences:
        """That agent's verdicts on pairs of random walks from one state."""
        candidate = self.candidates[self._name(name)]
        judge = candidate.judge(candidate.settled(values or {}))
        return self._named(
            simulation.preferences(self.mdp, self.agent(name, values), judge, pairs, steps, seed)
        )

    def _named(self, data: Any) -> Any:
        return dataclasses.replace(data, state_names=self.state_names, action_names=self.action_names)


def _checked(mdp: MDP, data: Demonstrations | Preferences) -> Demonstrations | Preferences:
    if isinstance(data, Demonstrations):
        data.places(mdp)
    else:
        data.refuse(
            data.within(mdp).lengths < data.lengths,
            "a segment of this pair has an action in a terminal state. End it there, with no action.",
        )
    data.check_moves(mdp)
    return data


def read_problem(
    path: str | os.PathLike,
    *,
    choices: str | os.PathLike | None = None,
    preferences: str | os.PathLike | None = None,
) -> Problem:
    """Read a problem file, or a folder's problem.toml. The other two replace its files of data."""
    file = expand_path(path)
    file = file / "problem.toml" if file.is_dir() else file
    if not file.exists():
        raise ValueError(
            f"There is no file {file}. Name a problem file, or write an example with `dsirl init`."
        )
    if file.suffix.lower() in (".csv", ".tsv", *WORKBOOKS):
        raise ValueError(
            f"{file} is a table, not a problem file. Write one with `dsirl init`, and name the table in it."
        )
    return Problem(Section.read(file), *(it and Path(it) for it in (choices, preferences)))  # type: ignore[arg-type]
