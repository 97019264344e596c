"""Markov decision processes: dynamics, how they are stored, and the forms a reward may take."""

from dsirl.mdp.actions import Actions
from dsirl.mdp.per_action import PerAction, elementwise
from dsirl.mdp.process import MDP
from dsirl.mdp.rewards import OnArrival, OnTransition, Reward
from dsirl.mdp.storage import Transitions

__all__ = ["MDP", "Actions", "OnArrival", "OnTransition", "PerAction", "Reward", "Transitions", "elementwise"]
