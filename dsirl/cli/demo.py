"""`dsirl demo`: what a rational and a dual-system model each make of a dieter."""

import functools
import textwrap
from pathlib import Path

import dsirl
from dsirl.studies.dual_system import dieters, policies
from dsirl.writing import replacing

say = functools.partial(print, flush=True)


def run_demo(out: Path, seed: int) -> None:
    if out.suffix.lower() not in (".png", ".pdf", ".svg") or not out.parent.is_dir():
        raise ValueError(f"--out is {out}; name a .png, .pdf or .svg in a folder that exists.")
    say("A dieter walks to kale, past a donut.")
    say("Impulsive system 1 values the donut at +1 and the kale at 0. Patient system 2: -1 and +1.\n")
    names = {"D": "the donut (D)", "K": "the kale (K)"}
    figure = dsirl.plot.policy_figure(policies.GRID, policies.plans(), start=policies.GRID.start, names=names)
    with replacing(out) as file:
        figure.savefig(file, format=out.suffix[1:].lower(), dpi=130)
    say(f"Saved the policies to {out}")

    data = dieters.watch("naive", seed)
    say(f"Simulated {len(data):,} choices of the naive dieter.")
    say("\nRational model")
    say(rational := dsirl.fit(dieters.MODELS["rational"], data, seed=seed))
    say("\nDual-system model (d: donut, k: kale; 1 and 2: the system)")
    say(dual := dsirl.fit(dieters.MODELS["naive"], data, seed=seed))

    def opinion(worth: float) -> str:
        return f"{'likes' if worth > 0 else 'dislikes'} donuts ({worth:+.2f})"

    verdict = (
        f"The rational fit concludes that the dieter {opinion(rational.params['donut'])}. "
        f"The dual-system fit finds that system 1 {opinion(dual.params['d1'])} "
        f"and that system 2 {opinion(dual.params['d2'])}. "
        f"Its log-likelihood differs from the rational fit's by "
        f"{dual.log_likelihood - rational.log_likelihood:+,.0f}."
    )
    say("\n" + textwrap.fill(verdict, 90, break_on_hyphens=False))
