"""How a case is timed."""

import resource
import statistics
import sys
import time

from timing import timed

ROUNDS, PATIENCE = 5, 10  # the most rounds, and the seconds after which no other begins
REST = 0.2  # seconds, for the last contender's threads to stop spinning
LEAST = 0.2  # seconds: a quicker call is repeated within its round


def peak_megabytes(whose=resource.RUSAGE_SELF):
    return resource.getrusage(whose).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def in_turns(*clocks):
    """The median of the seconds that each function reports. They take turns, to share any noise."""
    times, start = [[] for _ in clocks], time.perf_counter()
    while len(times[0]) < ROUNDS and time.perf_counter() - start < PATIENCE:
        for own, clock in zip(times, clocks, strict=True):
            time.sleep(REST)
            calls, begun = [clock()], time.perf_counter()
            while calls[0] + time.perf_counter() - begun < LEAST:
                calls.append(clock())
            own.append(statistics.median(calls))
    return list(map(statistics.median, times))


def clock_of(function):
    return lambda: timed(function)[1]


class Race(dict):
    """A row of the table. dsirl goes first, so that its cold time and its memory are its own."""

    def first(self, ours):
        result, self["cold (s)"] = timed(ours)
        self["peak (MB)"] = peak_megabytes()
        return result

    def alone(self, ours):
        self.first(ours)
        (self["warm (s)"],) = in_turns(clock_of(ours))
        return self

    def against(self, name, clock, ours):
        ours()  # a peer that is built on JAX may have made it compile again
        self["warm (s)"], self["peer (s)"] = in_turns(clock_of(ours), clock)
        return self | {"peer": name, "ratio": self["peer (s)"] / self["warm (s)"]}
