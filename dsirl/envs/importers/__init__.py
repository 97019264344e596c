"""Other libraries' problems, as an MDP and a reward. None of those libraries is imported."""

from dsirl.envs.importers.matrices import from_mdptoolbox, from_quantecon
from dsirl.envs.importers.toy_text import from_gymnasium

__all__ = ["from_gymnasium", "from_mdptoolbox", "from_quantecon"]
