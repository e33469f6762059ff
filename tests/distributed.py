"""Run a test function in real processes, joined by `jax.distributed` on loopback.

def body():  # at the top level of a test module, with no arguments
    return jax.process_index(), jax.device_count()

def test_it():
    assert run_in_processes(body) == [[0, 4], [1, 4]]
"""

import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]


def run_in_processes(function, processes=2, devices_each=2, timeout=120):
    """What `function()` returned in each process, by way of JSON. Fails if any process does."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would be handed even loopback connections by gRPC.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices_each)}
    command = [sys.executable, "-m", "tests.distributed", inspect.getfile(function)]
    command += [function.__name__, address, str(processes)]
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{rank}.log") for rank in range(processes)]
        results = [log.with_suffix(".json") for log in logs]
        workers = []
        try:
            for rank, (log, result) in enumerate(zip(logs, results, strict=True)):
                with log.open("w") as output:
                    options = {"cwd": ROOT, "env": env, "stdout": output, "stderr": output}
                    workers.append(subprocess.Popen([*command, str(rank), result], **options))
            _wait(workers, timeout)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        assert not any(worker.returncode for worker in workers), "\n".join(
            f"--- process {rank} exited with {worker.returncode}\n{log.read_text()}"
            for rank, (worker, log) in enumerate(zip(workers, logs, strict=True))
        )
        return [json.loads(result.read_text()) for result in results]


def _wait(workers, timeout):
    """Until all have ended or one has failed, which would leave the others waiting for it."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [worker.poll() for worker in workers]
        if any(codes) or None not in codes:
            return
        time.sleep(0.05)


def _work(path, name, address, processes, rank, result):
    jax.distributed.initialize(
        address,
        int(processes),
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    Path(result).write_text(json.dumps(runpy.run_path(path)[name]()))
    jax.distributed.shutdown()


if __name__ == "__main__":
    _work(*sys.argv[1:])
