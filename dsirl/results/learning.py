"""`learn_reward`: train a network on preferences, and use what it has learned."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.special import expit

from dsirl.arrays import check_count
from dsirl.data import Demonstrations, Preferences
from dsirl.mdp import MDP
from dsirl.preferences import training
from dsirl.preferences.encoding import Code, Encoder, Segments
from dsirl.results.base import Report, Result
from dsirl.results.progress import Shown, showing_epochs

PerStep = Float[np.ndarray, "pairs 2 steps"]

WINDOWS_AT_ONCE = 2**16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LearnedReward(Result):
    """A trained network, as it was after its best epoch.

    Attributes:
        network: Which kind, and its sizes.
        weights: Its flax variables.
        losses: After each epoch, the mean cross-entropy in training and on the validation pairs.
        converged: Whether the validation loss stopped falling before the epochs ran out.
        pairs: How many were trained on, and how many were kept for validation.
        terminal: The states at which segments are cut, if the MDP was given.
    """

    network: Any
    weights: Any
    losses: Float[np.ndarray, "epochs 2"]
    converged: bool
    pairs: tuple[int, int]
    terminal: np.ndarray | None
    _encoder: Encoder

    def steps(self, pairs: Preferences) -> tuple[PerStep, PerStep]:
        """Each step's reward and its weight in the segment's score. Both are 0 for padding."""
        _check_pairs(pairs)
        longest = pairs.states.shape[2]
        segments = _encoded(self._encoder, pairs, self.terminal, self.network.has_clock)
        found = training.evaluate(
            self.network, self.weights, len(pairs), lambda it: training.take(segments, it)
        )
        rewards, importance = (_resized(it, longest) for it in found)
        return rewards, importance

    def predict(self, pairs: Preferences) -> Float[np.ndarray, "pairs"]:
        """The probability that segment 1 is preferred."""
        return expit(training.lead(*self.steps(pairs)))

    def loss(self, pairs: Preferences) -> float:
        """The mean cross-entropy, in nats. Chance is 0.693."""
        return float(training.cross_entropy(training.lead(*self.steps(pairs)), pairs.labels).mean())

    def relabel(
        self, states: ArrayLike | Demonstrations, actions: ArrayLike | None = None, *, episodes: Any = None
    ) -> Float[np.ndarray, "rows"]:
        """A reward for each row of some trajectories: `Demonstrations`, or flat arrays with a row a step.

        A row's reward sees the rows before it in its episode, as far back as the longest segment in training.
        Without episodes, flat arrays are one trajectory, and the rows of demonstrations are independent.
        """
        if isinstance(states, Demonstrations):
            data = states
            states, actions = data.states, data.actions
            order, begins = data.runs()
            begins |= data.episodes is None
        else:
            if np.ndim(states) == 0 or np.shape(actions)[:1] != np.shape(states)[:1]:  # type: ignore[arg-type]
                raise ValueError("Pass Demonstrations, or states and actions with a row for each step.")
            blank = np.zeros(np.shape(states)[0], int)
            order, begins = Demonstrations.from_arrays(blank, blank, episodes=episodes).runs()
        rows, places = self._encoder(states, actions, np.ones(len(order), bool)), np.arange(len(order))
        width = 1 if self.network.is_markov else self._encoder.steps
        firsts = np.maximum(np.maximum.accumulate(places * begins), places - width + 1)

        def windows(all_ends: np.ndarray, chosen: np.ndarray) -> Segments:
            ends = all_ends[chosen]
            window = firsts[ends, None] + np.arange(width)
            seen = training.take(rows, order[np.minimum(window, ends[:, None])])
            return seen.replace(mask=window <= ends[:, None])

        rewards = np.empty(len(order))
        for first in range(0, len(order), WINDOWS_AT_ONCE):
            ends = places[first : first + WINDOWS_AT_ONCE]
            found, _ = training.evaluate(
                self.network, self.weights, len(ends), functools.partial(windows, ends)
            )
            rewards[order[ends]] = found[np.arange(len(ends)), ends - firsts[ends]]
        return rewards

    def markov_reward(
        self, states: ArrayLike | None = None, actions: ArrayLike | None = None
    ) -> Float[np.ndarray, "states actions"]:
        """A `MarkovMLP`'s reward, for an agent. If it takes features, pass those of each state or action."""
        if not self.network.is_markov:
            raise ValueError(
                f"The rewards of {type(self.network).__name__} depend on the steps before, which a plan "
                "does not see. Train a MarkovMLP, or use relabel."
            )
        every = []
        for code, given in zip(self._encoder[:2], (states, actions), strict=True):
            if given is None and not code.size:
                raise ValueError(f"The network takes features, so pass `{code.role}s`, with a row for each.")
            every.append(np.arange(code.size) if given is None else np.asarray(given))
        state, action = np.indices(shape := (len(every[0]), len(every[1]))).reshape(2, -1)
        return self.relabel(every[0][state], every[1][action]).reshape(shape)

    def _columns(self) -> dict[str, Any]:
        training_loss, validation_loss = self.losses.T
        epochs = np.arange(1, len(self.losses) + 1)
        return {"epoch": epochs, "training_loss": training_loss, "validation_loss": validation_loss}

    def _report(self) -> Report:
        best = self.losses[:, 1].argmin()
        rows = [
            [name, f"{count:,}", f"{loss:.4f}"]
            for name, count, loss in zip(
                ("training", "validation"), self.pairs, self.losses[best], strict=True
            )
        ]
        notes = ["Chance is 0.6931. The validation pairs chose the epoch, so test on others."]
        notes += ["NOT CONVERGED: the validation loss may fall further. Raise `epochs`."] * (
            not self.converged
        )
        notes += ["NOTHING LEARNED: it predicts no better than chance."] * bool(
            self.losses[best, 1] >= np.log(2)
        )
        head = f"{type(self.network).__name__} after epoch {best + 1} of {len(self.losses)}"
        return Report(head, ["", ">pairs", ">loss"], rows, notes)

    def _state(self) -> Any:
        from dsirl import networks

        if getattr(networks, kind := type(self.network).__name__, None) is not type(self.network):
            raise ValueError(f"A file holds no code, so it cannot hold {kind}. Save its `weights` yourself.")
        sizes = {it.name: getattr(self.network, it.name) for it in dataclasses.fields(self.network)}
        encoder = (*map(tuple, self._encoder[:2]), self._encoder.steps)
        return super()._state() | {"network": (kind, sizes | {"parent": None}), "_encoder": encoder}

    @classmethod
    def _from_state(cls, state: Any) -> Self:
        from dsirl import networks

        (kind, sizes), (states, actions, steps) = state["network"], state["_encoder"]
        network = {name: getattr(networks, name) for name in networks.__all__}[kind](**sizes)
        return cls(**state | {"network": network, "_encoder": Encoder(Code(*states), Code(*actions), steps)})


def learn_reward(
    network: Any,
    pairs: Preferences,
    *,
    mdp: MDP | None = None,
    validation: float = 0.2,
    batch_size: int = 64,
    learning_rate: float = 1e-3,
    weight_decay: float = 1e-4,
    epochs: int = 500,
    patience: int = 15,
    seed: int = 0,
    progress: Shown = None,
) -> LearnedReward:
    """Train a network on preferences, in float32.

    Args:
        network: One of `dsirl.networks`, such as `PreferenceTransformer()`.
        pairs: The judged segments.
        mdp: If they are in one, it tells how many states and actions there are, and where segments end.
        validation: The share of the pairs that is kept out of training, to choose the epoch.
        batch_size: The most pairs in a step of AdamW.
        learning_rate, weight_decay: AdamW's.
        epochs: The most passes through the pairs.
        patience: Training stops after this many that do not lower the validation loss.
        seed: For the split, the order, the first weights and dropout.
        progress: As for `fit`; a function hears the validation loss.
    """
    from dsirl.networks import Network

    if not isinstance(network, Network):
        raise ValueError(f"network is {network!r}; pass one such as dsirl.networks.PreferenceTransformer().")
    _check_pairs(pairs)
    schedule = training.Schedule(batch_size, learning_rate, weight_decay, epochs, patience)
    if not 0 < validation < 1 or not 0 < (kept := round(validation * len(pairs))) < len(pairs):
        raise ValueError(
            f"validation is {validation}; it must leave some of the {len(pairs)} pairs on each side."
        )
    is_held_out = np.random.default_rng(check_count("seed", seed, least=0)).permutation(len(pairs)) < kept

    pairs, terminal = (pairs, None) if mdp is None else (pairs.within(mdp), np.array(mdp.terminal))
    encoder = Encoder(
        Code.of("state", pairs.states[pairs.mask], mdp and mdp.n_states),  # type: ignore[arg-type]
        Code.of("action", pairs.actions[pairs.mask], mdp and mdp.n_actions),  # type: ignore[arg-type]
        int(pairs.lengths.max()),
    )
    segments = _encoded(encoder, pairs, terminal, True)
    with showing_epochs(progress) as report, jax.enable_x64(False):
        trained = training.train(network, segments, pairs.labels, is_held_out, schedule, seed, report)
    return LearnedReward(
        network,
        trained.weights,
        trained.losses,
        trained.stopped,
        (len(pairs) - kept, kept),
        terminal,
        encoder,
    )


def _check_pairs(pairs: Any) -> None:
    if not isinstance(pairs, Preferences):
        raise ValueError(
            f"Expected Preferences but got {type(pairs).__name__}; see dsirl.Preferences.from_arrays."
        )


def _encoded(encoder: Encoder, pairs: Preferences, terminal: np.ndarray | None, has_clock: bool) -> Segments:
    """Padded to the longest in training, so that all data share one compiled program."""
    segments = encoder(pairs.states, pairs.actions, pairs.mask)
    mask = (
        pairs.mask if terminal is None else pairs.mask & ~np.logical_or.accumulate(terminal[pairs.states], 2)
    )
    pairs.refuse(
        ~mask[..., 0], "a segment starts in a terminal state, so nothing happens in it. Drop the pair."
    )
    if has_clock:
        problem = (
            f"a segment is longer than any in training, {encoder.steps} steps. Shorten it, or use relabel."
        )
        pairs.refuse(mask.sum(axis=2) > encoder.steps, problem)
    steps = max(encoder.steps, mask.sum(axis=2).max())
    return jax.tree.map(lambda leaf: _resized(leaf, steps), segments.replace(mask=mask))


def _resized(array: np.ndarray, steps: int) -> np.ndarray:
    array = array[:, :, :steps]
    return np.pad(array, [(0, steps - size if axis == 2 else 0) for axis, size in enumerate(array.shape)])
