"""The calls that fit and infer, and the results that users hold."""

from dsirl.results.comparison import Comparison, compare
from dsirl.results.estimate import Fit
from dsirl.results.fitting import fit, fit_many
from dsirl.results.interventions import Interventions, interventions
from dsirl.results.learning import LearnedReward, learn_reward
from dsirl.results.many import Fits
from dsirl.results.populations import Mixture, Population, fit_mixture, fit_population
from dsirl.results.posterior import Posterior, posterior
from dsirl.results.restoration import restore
from dsirl.results.saving import load
from dsirl.results.testing import RatioTest, dual_system_test

__all__ = [
    "Comparison",
    "Fit",
    "Fits",
    "Interventions",
    "LearnedReward",
    "Mixture",
    "Population",
    "Posterior",
    "RatioTest",
    "compare",
    "dual_system_test",
    "fit",
    "fit_many",
    "fit_mixture",
    "fit_population",
    "interventions",
    "learn_reward",
    "load",
    "posterior",
    "restore",
]
