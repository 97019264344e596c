"""Other libraries' planners, each in all the settings that might be its best.

A setting takes (mdp, discount, error) and gives `prepare(reward)`, which gives the call to time. So a peer is
not charged for building its problem, nor for compiling again for each reward.
"""

import functools

import jax.numpy as jnp
import numpy as np

MOST = 10**7  # iterations


def quantecon(method, mdp, discount, error, *, dense=False, **options):
    from quantecon.markov import DiscreteDP

    matrix, pairs = absorbing(mdp), np.divmod(np.arange(mdp.n_states * mdp.n_actions), mdp.n_actions)
    problem = DiscreteDP(0.0 * pairs[0], matrix.toarray() if dense else matrix, discount, *pairs)

    def prepare(reward):
        problem.R[:] = reward[pairs[0]]
        # Its epsilon bounds the error of the values by epsilon / 2.
        return lambda: problem.solve(method, epsilon=2 * error, max_iter=MOST, **options).v

    return prepare


def mdpsolver(algorithm, mdp, discount, error, **options):
    import mdpsolver

    following, chances = (it.tolist() for it in successors(mdp))

    def prepare(reward):
        model = mdpsolver.model()
        rewards = np.repeat(reward[:, None], mdp.n_actions, axis=1).tolist()
        model.mdp(discount=discount, rewards=rewards, tranMatProbs=chances, tranMatColumns=following)

        def solve():
            model.solve(algorithm, tolerance=error, makeFinalCheck=False, **options)
            return model.getValueVector()

        return solve

    return prepare


def mdpax(mdp, discount, error):
    from mdpax.core.problem import Problem
    from mdpax.solvers.value_iteration import ValueIteration

    following, chances = map(jnp.asarray, successors(mdp))

    def prepare(reward):
        class Tabular(Problem):
            name = "tabular"

            def _construct_state_space(self):
                return jnp.arange(mdp.n_states)

            def _construct_action_space(self):
                return jnp.arange(mdp.n_actions)

            def _construct_random_event_space(self):
                return jnp.arange(chances.shape[2])

            def state_to_index(self, state):
                return state[0]

            def random_event_probability(self, state, action, event):
                return chances[state[0], action[0], event[0]]

            def transition(self, state, action, event):
                return following[state, action, event], jnp.asarray(reward)[state[0]]

        solver = ValueIteration(
            Tabular(), gamma=discount, epsilon=error, max_batch_size=mdp.n_states, verbose=0
        )
        solver.solve(1)  # compiles

        def solve():
            solver.values = jnp.zeros(mdp.n_states)
            values = solver.solve(MOST).values
            # It stops by the span, and so leaves a shift, which one more sweep tells.
            swept, _ = solver._iteration_step()
            change = swept - values
            return np.asarray(swept + (change.min() + change.max()) / 2 * discount / (1 - discount))

        return solve

    return prepare


def absorbing(mdp):
    """The transitions, with a loop in each terminal state. Those must pay nothing."""
    matrix = mdp.to_sparse().tolil()
    rows = np.flatnonzero(np.repeat(mdp.terminal, mdp.n_actions))
    matrix[rows, rows // mdp.n_actions] = 1
    return matrix.tocsr()


def successors(mdp):
    """Next states and their chances, of shape (states, actions, successors)."""
    matrix = absorbing(mdp)
    lengths = np.diff(matrix.indptr)
    used = np.arange(lengths.max()) < lengths[:, None]
    following, chances = np.zeros(used.shape, int), np.zeros(used.shape)
    following[used], chances[used] = matrix.indices, matrix.data
    return (it.reshape(mdp.n_states, mdp.n_actions, -1) for it in (following, chances))


def settings(mdp):
    found = {"QuantEcon, value iteration": functools.partial(quantecon, "vi")}
    is_wide = mdp.to_sparse().nnz > mdp.n_actions * mdp.n_states**2 / 20
    for dense in {False, is_wide}:
        name = "QuantEcon" + ", dense" * dense
        if mdp.n_states <= 20_000:  # beyond that its factorisations take minutes
            found[f"{name}, policy iteration"] = functools.partial(quantecon, "pi", dense=dense)
        for k in 3, 10, 20, 40, 80, 320:
            found[f"{name}, modified, k={k}"] = functools.partial(quantecon, "mpi", dense=dense, k=k)
    for name, options in {
        "serial": {"parallel": False},
        "parallel": {},
        "Gauss-Seidel": {"update": "gs"},
    }.items():
        if name != "Gauss-Seidel":  # which took 40 seconds for 1,024 states
            found[f"mdpsolver, value iteration, {name}"] = functools.partial(mdpsolver, "vi", **options)
        for k in 5, 20, 100:
            found[f"mdpsolver, modified, k={k}, {name}"] = functools.partial(
                mdpsolver, "mpi", parIterLim=k, **options
            )
    return found | {"mdpax, value iteration": mdpax}
