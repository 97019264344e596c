"""Parameters, model classes, choice layers, preference models, designs and likelihoods."""

from dsirl.models.base import log_likelihood
from dsirl.models.choice import Habit, Lapse
from dsirl.models.heuristic import Heuristic
from dsirl.models.model import Model
from dsirl.models.parameters import Param
from dsirl.models.preference import PartialReturn, Regret

__all__ = ["Habit", "Heuristic", "Lapse", "Model", "Param", "PartialReturn", "Regret", "log_likelihood"]
