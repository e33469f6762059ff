"""Run the benchmarks: `python -m benchmarks [suite ...]`."""

import argparse
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

from benchmarks.models import RANDOM_WEIGHTS
from benchmarks.timing import machine

SUITES = [
    module.name.removeprefix("bench_")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name.startswith("bench_")
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
parser.add_argument("--random-weights", action="store_true", help="download no models")
options = parser.parse_args()
suites = options.suites or SUITES
if options.random_weights:
    os.environ[RANDOM_WEIGHTS] = "1"
if unknown := set(suites) - set(SUITES):
    parser.error(f"no suite named {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")

# A process for each suite, so that none inherits another's caches or memory.
print(machine(), flush=True)
failures = [subprocess.call([sys.executable, "-m", f"benchmarks.bench_{name}"]) for name in suites]
sys.exit(any(failures))
