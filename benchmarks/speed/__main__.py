"""Time dsirl: against its peers, through each interface, and at scale. Run it as `python benchmarks/speed`.

Each case has a process of its own, so that its first call is cold and its peak memory is its own.
"""

import argparse
import importlib
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jax
import pandas as pd

PARTS = "planning", "fitting", "batches", "costs", "interfaces", "scale", "device"
sys.path.append(str(Path(__file__).parents[1]))  # for what all the benchmarks share


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"by default all of {', '.join(PARTS)}")
    parser.add_argument("--only", default="", help="a regular expression that a case's name must match")
    parser.add_argument("--verbose", action="store_true", help="show every setting of every peer")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if options.case:
        jax.config.update("jax_enable_x64", True)
        row = importlib.import_module(options.parts[0]).RACES[options.case][1]()
        return print(json.dumps(row))

    # This process starts no backend, which would take a GPU's memory from the cases.
    device = subprocess.check_output(
        [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"], text=True
    )
    print(
        f"{device.strip()}, {os.cpu_count()} cores, Python {platform.python_version()}, JAX {jax.__version__}"
    )
    failed = [not run_part(part, options.only, options.verbose) for part in options.parts]
    return int(any(failed))


def run_part(part, only, verbose):
    module, rows, sound = importlib.import_module(part), [], True
    for name, (target, _) in module.RACES.items():
        if not re.search(only, name):
            continue
        case = subprocess.run(
            [sys.executable, __file__, part, "--case", name], capture_output=True, text=True
        )
        lines = case.stdout.splitlines()
        if case.returncode:
            print(f"{name} FAILED\n{case.stdout}{case.stderr}", flush=True)
            sound = False
            continue
        rows.append({"work": name} | json.loads(lines.pop()) | ({"target": target} if target else {}))
        print(f"  {rows[-1]}", file=sys.stderr, flush=True)
        print("".join(f"{line}\n" for line in lines if verbose or "left out" in line), end="", flush=True)
    if rows:
        table = pd.DataFrame(rows).to_string(
            index=False, na_rep="", float_format=lambda it: f"{float(f'{it:.3g}'):g}"
        )
        print(f"\n{module.__doc__.splitlines()[0]}\n{table}\n", flush=True)
    return sound


sys.exit(main())
