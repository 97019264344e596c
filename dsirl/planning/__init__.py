"""Plan for an agent in an MDP, for one or a population, and simulate what it does."""

from dsirl.planning.checked import PlanningError, solve, solve_batch
from dsirl.planning.policies import Rollout, evaluate, occupancy, rollout, stationary
from dsirl.planning.pure import plan
from dsirl.planning.result import Plan
from dsirl.planning.simulation import simulate

__all__ = [
    "Plan",
    "PlanningError",
    "Rollout",
    "evaluate",
    "occupancy",
    "plan",
    "rollout",
    "simulate",
    "solve",
    "solve_batch",
    "stationary",
]
