"""Print the seconds that a peer's first fit takes in a fresh process.

The arguments are a function of `problems`, a function of `peers.logit`, and the name of one of its settings.
"""

import sys

import jax
import problems
from peers import logit
from timing import timed

if __name__ == "__main__":
    problem_name, peer_name, setting = sys.argv[1:]
    jax.config.update("jax_enable_x64", True)
    settings = getattr(logit, peer_name)(*getattr(problems, problem_name)())
    print(timed(settings[setting])[1])
