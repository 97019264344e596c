"""How long work reports its progress."""

from typing import Protocol


class ProgressCallback(Protocol):
    def __call__(self, best: float = ..., *, begun: int = 0, finished: int = 0) -> None:
        """Is called, from any thread, with a value that was reached, or with jobs that were added or done."""


def ignore_progress(best: float = 0.0, *, begun: int = 0, finished: int = 0) -> None:
    pass
