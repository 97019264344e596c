"""The merging car's path for several horizons, when no action slips."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

import dsirl
from dsirl.studies.findings import MARKS, Findings, panels

CAR = dsirl.envs.MergingCar(slip=0.0)
HORIZONS, DISCOUNT, STEPS = (1, 3, 6, 12, 24), 0.95, 24
START = CAR.state(position=-0.6, lane=0, speed=1.0)


def drive(horizon: int, seed: int) -> pd.DataFrame:
    driver = dsirl.agents.Rational(CAR.reward(), DISCOUNT, biases=[dsirl.biases.Myopic(horizon)])
    states = dsirl.simulate(CAR.mdp, driver, starts=[START], max_steps=STEPS, seed=seed).states
    speeds = CAR.speed[states]
    # The states stop at the end of the grid, and the car does not.
    gained = np.cumsum([0, *(speeds[:-1] - CAR.others_speed) * CAR.step])
    columns = {"horizon": horizon, "step": np.arange(STEPS), "position": CAR.position[START] + gained}
    columns |= {"lane": CAR.lane[states], "speed": speeds, "reward": CAR.reward().reward[states]}
    return pd.DataFrame(columns)


def run(quick: bool, seed: int) -> Findings:
    paths = [drive(horizon, seed) for horizon in HORIZONS]
    figure, every = panels(
        "Merging, as seen from the other cars",
        len(paths),
        2,
        (5, 1.3),
        sharex="col",
        sharey="col",
        width_ratios=[3, 1],
    )
    for (road, gauge), path, horizon in zip(every.reshape(-1, 2), paths, HORIZONS, strict=True):
        _draw_road(road)
        road.plot(path["position"], path["lane"], markersize=3.5, **MARKS[0])
        road.set_title(f"{horizon} step{'s' * (horizon > 1)} ahead", loc="left", fontsize="medium")
        gauge.plot(path["step"], path["speed"], color=MARKS[0]["color"])
        gauge.set(yticks=[CAR.others_speed, CAR.wanted_speed], ylim=(0.6, 1.5), ylabel="speed")
        gauge.grid(axis="y", color="0.9")
    road.set_xlabel("position, from the rear car (a dot for each step)")
    gauge.set_xlabel("step")
    return Findings(pd.concat(paths, ignore_index=True), figure)


def _draw_road(axes: Axes) -> None:
    axes.axhspan(-0.5, 1.5, color="0.93")
    axes.axhline(0.5, color="white", linestyle="--", linewidth=2)
    length, width = CAR.reach
    for car in CAR.others:
        axes.add_patch(Rectangle((car - length / 2, 1 - width / 2), length, width, color="0.45"))
    axes.set_yticks([0, 1], ["left lane", "right lane"])
    axes.set_ylim(1.5, -0.5)
