"""How every benchmark measures and prints."""

import multiprocessing
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
from tabulate import tabulate


def machine():
    """Asked of another process, so that this one does not take the accelerator."""
    ask = "import jax; print(jax.devices()[0].device_kind)"
    device = subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    return f"JAX {jax.__version__}, {device}, {os.cpu_count()} {platform.machine()} cores"


def once(run):
    """Seconds for one call, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def first_call(run):
    """Seconds for a call that finds nothing traced or compiled."""
    jax.clear_caches()
    return once(run)


def warm(*runs, seconds=0.5):
    """Median seconds of each function once compiled, taken in turns so drift hits all alike."""
    for run in runs:
        once(run)
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([once(run) for run in runs])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def show(title, headers, rows):
    """Print a Markdown table, ready for docs/benchmarks.md."""
    table = tabulate(rows, headers, tablefmt="github", disable_numparse=True)
    print(f"\n### {title}\n\n{table}", flush=True)


def _with_peak_memory(function, *args):
    result = function(*args)
    unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def alone(function, *args):
    """What `function` returns in a new process, and that process's peak memory in bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak_memory, function, *args).result()
