"""`dsirl reproduce`: run studies, and write each one's figure and numbers."""

import time
from pathlib import Path

from dsirl.studies import STUDIES, reproduce
from dsirl.writing import replacing, write_csv


def run_reproduce(name: str, out: Path, quick: bool, seed: int) -> None:
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out is {out}, which is a file; name a folder.")
    out.mkdir(parents=True, exist_ok=True)
    for study in STUDIES if name == "all" else [name]:
        start = time.perf_counter()
        table, figure = reproduce(study, quick=quick, seed=seed)
        write_csv(table, out / f"{study}.csv")
        with replacing(out / f"{study}.png") as file:
            figure.savefig(file, format="png", dpi=110)
        print(f"{out / study}.png and .csv, in {time.perf_counter() - start:.0f} s", flush=True)
