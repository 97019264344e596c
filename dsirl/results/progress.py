"""A line of progress for long fits."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

DELAY = 2.0  # seconds; a shorter fit shows nothing


Listener = Callable[[float], object]
Shown = bool | Listener | None


class Progress:
    """A `ProgressCallback`, which may be told from several threads."""

    def __init__(self, bar: tqdm, listener: Listener | None) -> None:
        self.bar, self.listener = bar, listener
        self.begun, self.finished, self.best = 0, 0, -math.inf
        self.lock = threading.Lock()

    def __call__(self, best: float = -math.inf, *, begun: int = 0, finished: int = 0) -> None:
        with self.lock:
            self.begun, self.finished = self.begun + begun, self.finished + finished
            self.best = max(self.best, best)
            if self.begun > 1:
                self.bar.set_postfix_str(f"{self.finished:,} of {self.begun:,} done", refresh=False)
            elif math.isfinite(self.best):
                self.bar.set_postfix_str(f"log-likelihood {self.best:.3f}", refresh=False)
            self.bar.update()
            if self.listener is not None and math.isfinite(self.best):
                self.listener(self.best)


@contextlib.contextmanager
def showing_progress(wanted: Shown = None, doing: str = "Fitting") -> Iterator[Progress]:
    with _line(wanted, doing) as bar:
        yield Progress(bar, wanted if callable(wanted) else None)


@contextlib.contextmanager
def showing_epochs(wanted: Shown) -> Iterator[Callable[[int, float], object]]:
    def report(epoch: int, loss: float) -> None:
        bar.set_postfix_str(f"epoch {epoch}, validation loss {loss:.4f}", refresh=False)
        bar.update()
        if callable(wanted):
            wanted(loss)

    with _line(wanted, "Training") as bar:
        yield report


def _line(wanted: Shown, doing: str) -> tqdm:
    """By default, it shows only where a person is watching: in a terminal or a notebook."""
    if wanted is None:
        wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    layout = doing + ": {elapsed}{postfix}"
    is_off = not wanted or callable(wanted)
    return tqdm(disable=is_off, delay=DELAY, mininterval=0.5, leave=False, miniters=1, bar_format=layout)
