"""Agents: what each one wants, and the equations by which it plans; and the parts to build another from."""

from dsirl.agents.base import Agent, Deliberation
from dsirl.agents.dual import Committed, Naive, QuasiHyperbolic, Sophisticated
from dsirl.agents.following import Following
from dsirl.agents.numbers import DISCOUNT, FINITE, NON_NEGATIVE, REWARD, SHARE, Range, within
from dsirl.agents.single import Boltzmann, Max, Rational, SingleSystem, Soft
from dsirl.solvers.equation import Backup, System

__all__ = [
    "DISCOUNT",
    "FINITE",
    "NON_NEGATIVE",
    "REWARD",
    "SHARE",
    "Agent",
    "Backup",
    "Boltzmann",
    "Committed",
    "Deliberation",
    "Following",
    "Max",
    "Naive",
    "QuasiHyperbolic",
    "Range",
    "Rational",
    "SingleSystem",
    "Soft",
    "Sophisticated",
    "System",
    "within",
]
