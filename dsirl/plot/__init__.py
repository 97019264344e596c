"""Figures. Importing this package imports Matplotlib, which `import dsirl` does not."""

from dsirl.plot.canvas import new_figure, with_legend
from dsirl.plot.choices import choices_figure, states_figure
from dsirl.plot.grid import draw_policy, policy_figure, policy_legend
from dsirl.plot.results import (
    estimates_figure,
    posterior_figure,
    profile_figure,
    steps_figure,
)

__all__ = [
    "choices_figure",
    "draw_policy",
    "estimates_figure",
    "new_figure",
    "policy_figure",
    "policy_legend",
    "posterior_figure",
    "profile_figure",
    "states_figure",
    "steps_figure",
    "with_legend",
]
