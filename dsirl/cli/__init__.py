"""The `dsirl` command. Nothing here imports JAX until a command runs."""

import importlib
import os
import sys
from collections.abc import Sequence

from dsirl.cli.arguments import parser
from dsirl.writing import printable

DONE, BAD_INPUT, NO_ANSWER, FAULT, INTERRUPTED, PIPE_CLOSED = 0, 1, 3, 70, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(parser().parse_args(arguments))
    module, name = options.pop("run").split(":")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _try_enable_compilation_cache()
        code = getattr(importlib.import_module(f"{__name__}.{module}"), name)(**options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`. Python would fail again when it flushes on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except Exception as error:
        if os.environ.get("DSIRL_TRACEBACK"):
            raise
        return _explain(error)
    return code or DONE


def _explain(error: Exception) -> int:
    message, code = str(error), NO_ANSWER if hasattr(error, "status") else BAD_INPUT
    if isinstance(error, MemoryError):
        message = f"There is not enough memory. Use a smaller problem or less data. {error}"
    elif not isinstance(error, ValueError | OSError):
        message = f"A fault in dsirl itself: {error!r}. To see where, run again with DSIRL_TRACEBACK=1."
        code = FAULT
    print("dsirl:", printable(message), file=sys.stderr)
    return code


def _try_enable_compilation_cache() -> None:
    """On small problems compilation takes most of the time, so later runs reuse its results."""
    from dsirl._utils.compilation_cache import enable_compilation_cache

    try:
        enable_compilation_cache()
    except OSError as error:
        print("dsirl: running without a compilation cache.", printable(str(error)), file=sys.stderr)
