"""Count XLA compilations and calls of dsirl's compiled programs, in all threads."""

import contextlib
from unittest import mock

import jax

from dsirl._utils.programs import BoundedFunction


@contextlib.contextmanager
def count_compilations():
    """Yield a list that receives each compiled program's name. A persistent cache hit counts too."""
    names = []

    def record_event(event, duration, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


@contextlib.contextmanager
def count_device_calls():
    """Yield a list that receives the function's name at each untraced call of a `bounded_jit` function."""
    names, original_call = [], BoundedFunction.__call__

    def record_call(self, *args, **kwargs):
        result = original_call(self, *args, **kwargs)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
            names.append(self.__name__)
        return result

    with mock.patch.object(BoundedFunction, "__call__", record_call):
        yield names
