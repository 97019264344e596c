"""Problem files: an environment, its features, candidate agents and data, with no code."""

from dsirl.problems.assessment import Assessment, assess
from dsirl.problems.plans import NamedPlan
from dsirl.problems.problem import Problem, read_problem

__all__ = ["Assessment", "NamedPlan", "Problem", "assess", "read_problem"]
