"""Time gpu-ppls on the CPU beside its peers: print tables, and write them as JSON."""

import argparse
import compileall
import json
import warnings
from functools import partial
from pathlib import Path

import gpu_ppls
from bench import (
    dpls,
    features,
    fits,
    images,
    interfaces,
    machine,
    methods,
    peers,
    preprocessing,
    readers,
    resampling,
    scaling,
    validation,
)
from bench.timing import print_table

SECTIONS = {
    "fits": partial(fits.run, fits.MAIN),
    "other-fits": partial(fits.run, fits.OTHER),
    "before-numba": fits.run_before_numba,
    "validation": validation.run,
    "preprocessing": preprocessing.run,
    "images": images.run,
    "responses": resampling.run_responses,
    "resamples": resampling.run_resamples,
    "resample-growth": resampling.run_growth,
    "peers": peers.run,
    "features": features.run,
    "interfaces": interfaces.run,
    "auto": methods.grid,
    "growth": methods.growth,
    "dpls": dpls.run,
    "ranks": scaling.run,
    "projection": scaling.projection,
    "readers": lambda options: readers.run(),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--only", default="", help="fits and validations whose name holds this")
    parser.add_argument("--rounds", type=int, default=5, help="timings of which the median counts")
    parser.add_argument("--no-sklearn", action="store_true", help="leave out its slow fits")
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).with_name("out"), help="a directory"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")

    warnings.filterwarnings("ignore", module="ikpls|sklearn")
    # An installed package has its bytecode, whatever PYTHONDONTWRITEBYTECODE says.
    compileall.compile_dir(Path(gpu_ppls.__file__).parent, quiet=1)
    options.out.mkdir(parents=True, exist_ok=True)
    results = {"machine": print_table("machine", [machine.describe_machine()])}
    for name in options.sections or SECTIONS:
        results[name] = print_table(name, SECTIONS[name](options))
        (options.out / "results.json").write_text(json.dumps(results, indent=1))


main()
