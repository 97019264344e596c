"""Run any number of tasks through a fixed number of slots, so that one compiled program serves them all.

A device call advances every slot by several steps. Between calls the host collects the finished tasks and
refills their slots. A finished task is frozen, so its result does not depend on the others.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from dsirl._utils.float64 import float64_scope
from dsirl._utils.programs import bounded_jit
from dsirl.arrays import MAX_CELLS
from dsirl.optimize.batch import BatchedObjective, choose_bucket, get_data_axes, round_down_to_power_of_two
from dsirl.optimize.objective import Data, Objective, select_tree
from dsirl.optimize.tasks import LocalOptimizer, LocalOptimum, Task, Termination, take_rows
from dsirl.optimize.workers import list_worker_devices, run_workers
from dsirl.solvers.devices import backend

# On a CPU the slots' Jacobians should stay in the cache. Above `SINGLE_SLOT_ELEMENTS` one Jacobian fills the
# vector units by itself. A call with fewer data sets than `MANY_DATASETS` would leave a wide chunk idle.
CPU_CHUNK_ELEMENTS, SINGLE_SLOT_ELEMENTS = 2**15, 2**13
FEW_SLOTS, MAX_CPU_SLOTS, MANY_DATASETS = 4, 64, 16
ACCELERATOR_SLOTS, TASKS_PER_DATASET = (32, 1024, 16384), 4
# While tasks are queued, a call returns as soon as this fraction of its slots is idle.
REFILL_FRACTION = 0.375

# From a point to the quantities that penalties index, and their Jacobian.
Measure = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def choose_slot_count(batch: BatchedObjective) -> int:
    """It is the same for every stage of a call, so that each model compiles one program."""
    jacobian_size = batch.table_size * batch.num_params
    if backend() != "cpu":
        count = choose_bucket(TASKS_PER_DATASET * batch.num_datasets_in_call, ACCELERATOR_SLOTS)
        return round_down_to_power_of_two(min(count, 4 * MAX_CELLS // jacobian_size))
    if jacobian_size > SINGLE_SLOT_ELEMENTS:
        return 1
    if batch.num_datasets_in_call < MANY_DATASETS:
        return FEW_SLOTS
    return round_down_to_power_of_two(min(CPU_CHUNK_ELEMENTS // jacobian_size, MAX_CPU_SLOTS))


def run_tasks(
    optimizer: LocalOptimizer,
    batch: BatchedObjective,
    tasks: Task,
    steps_per_call: int,
    measure: Measure | None = None,
) -> LocalOptimum:
    """Each task's result, as NumPy arrays.

    With `measure`, the host linearizes the tasks' penalized quantities at every trial point. So no function
    of the user's is compiled into the optimizer's program.
    """
    slot_count = choose_slot_count(batch)
    finished: list[tuple[np.ndarray, LocalOptimum]] = []

    def work(worker: int, num_workers: int) -> Iterator[None]:
        # A fixed share for each worker makes a run repeatable to the last bit.
        queue = np.arange(worker, len(tasks.start), num_workers)
        slots, is_idle = np.full(slot_count, queue[0]), np.ones(slot_count, bool)
        program = batch.shares_conditions, optimizer, batch.get_device_objective()
        state: Any = None
        while len(queue) or not is_idle.all():
            refilled = np.flatnonzero(is_idle)[: len(queue)]
            slots[refilled], is_idle[refilled], queue = queue[: len(refilled)], False, queue[len(refilled) :]
            if len(refilled):
                inputs = take_rows(tasks, slots), batch.gather_data(tasks.dataset[slots])
            state = _init_slots(*program, inputs) if state is None else state
            is_new = np.zeros(slot_count, bool)
            is_new[refilled] = True
            min_running = int((1 - REFILL_FRACTION) * slot_count) if len(queue) else 0
            limits = np.array([1 if measure else steps_per_call, min_running], np.int32)
            if measure:
                trials = np.where(is_new[:, None], inputs[0].start, state.trial)
                inputs = _linearize_quantities(inputs[0], trials, ~is_idle, measure), inputs[1]
            state, result = _advance_slots(*program, inputs, state, is_new, limits)

            result = jax.device_get(result)
            done = np.flatnonzero(~is_idle & (result.termination != Termination.RUNNING))
            finished.append((slots[done], take_rows(result, done)))
            batch.report_values(result.value - result.value_error, ~is_idle & ~result.is_approximate)
            is_idle[done] = True
            yield

    worker_devices = list_worker_devices(slot_count * batch.table_size * batch.num_params)
    run_workers(work, worker_devices[: -(-len(tasks.start) // slot_count)])
    indices, results = jax.tree.map(lambda *parts: np.concatenate(parts), *finished)
    return take_rows(results, np.argsort(indices))


@contextlib.contextmanager
def compile_in_background(optimizer: LocalOptimizer, batch: BatchedObjective) -> Iterator[None]:
    """Call `run_tasks`' programs for no steps in another thread, so that a first fit uses two cores."""
    slots = np.zeros(choose_slot_count(batch), int)
    inputs = Task.build(np.zeros((len(slots), batch.num_params)), slots), batch.gather_data(slots)
    device = list_worker_devices(0)[0]

    def call_programs() -> None:
        with float64_scope(), jax.default_device(device):
            program = batch.shares_conditions, optimizer, batch.get_device_objective()
            _advance_slots(*program, inputs, _init_slots(*program, inputs), slots > 0, np.zeros(2, np.int32))

    with ThreadPoolExecutor(1) as pool:
        # An error recurs when `run_tasks` makes the same call.
        pool.submit(call_programs)
        yield


def _linearize_quantities(tasks: Task, points: np.ndarray, is_running: np.ndarray, measure: Measure) -> Task:
    intercept, slope = tasks.intercept.copy(), tasks.slope.copy()
    for slot in np.flatnonzero(is_running & (tasks.stiffness > 0)):
        value, slope[slot] = take_rows(measure(points[slot]), tasks.quantity[slot])
        intercept[slot] = value - slope[slot] @ points[slot]
    return tasks._replace(intercept=intercept, slope=slope)


@functools.partial(bounded_jit, static_argnums=(0,))
def _init_slots(
    shares_conditions: bool,
    optimizer: LocalOptimizer,
    objective: Objective,
    inputs: tuple[Task, Data],
) -> Any:
    """States of idle slots."""

    def init(task: Task, data: Data) -> Any:
        state = optimizer.init(objective, task, optimizer.init_warm_start(objective, data))
        return state._replace(termination=jnp.int32(Termination.UNDEFINED_START))

    return jax.vmap(init, (0, get_data_axes(shares_conditions)))(*inputs)


@functools.partial(bounded_jit, static_argnums=(0,))
def _advance_slots(
    shares_conditions: bool,
    optimizer: LocalOptimizer,
    objective: Objective,
    inputs: tuple[Task, Data],
    state: Any,
    is_new: Bool[Array, "slots"],
    limits: Int[Array, "2"],
) -> tuple[Any, LocalOptimum]:
    """Restart the slots that have a new task, and step until one of the `limits` is reached."""
    (tasks, data), (max_steps, min_running) = inputs, limits

    def restart(task: Task, state: Any, is_new: Array) -> Any:
        cold_start = jax.tree.map(jnp.zeros_like, state.warm_start)
        return select_tree(is_new, optimizer.init(objective, task, cold_start), state)

    def step(task: Task, data: Data, state: Any) -> Any:
        is_running = state.termination == Termination.RUNNING
        return select_tree(is_running, optimizer.step(objective, task, data, state), state)

    def should_continue(carry: tuple[Array, Any]) -> Bool[Array, ""]:
        return (carry[0] < max_steps) & ((carry[1].termination == Termination.RUNNING).sum() > min_running)

    step_all = functools.partial(jax.vmap(step, (0, get_data_axes(shares_conditions), 0)), tasks, data)
    _, state = jax.lax.while_loop(
        should_continue,
        lambda carry: (carry[0] + 1, step_all(carry[1])),
        (jnp.int32(0), jax.vmap(restart)(tasks, state, is_new)),
    )
    return state, jax.vmap(functools.partial(optimizer.get_result, objective))(state)
