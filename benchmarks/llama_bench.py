"""llama.cpp as a peer, through the `llama-bench` that `make llama` builds."""

import json
import statistics
import subprocess
import time

from pretrained import EXPORTS
from racing import PAUSE, THREADS, RowError, pin

LLAMA_BENCH = EXPORTS.parent / "llama.cpp" / "out" / "bin" / "llama-bench"


class LlamaBench:
    """Each turn starts a process, which loads the model, warms up and times itself. It gives no results to check."""

    def __init__(self, path, *, past=0, prompt=0, decoded=0, repetitions=1):
        if not LLAMA_BENCH.exists():
            raise RowError(f"there is no {LLAMA_BENCH}: run `make llama`")
        options = {"model": path, "threads": THREADS, "repetitions": repetitions, "output": "json"}
        options |= {"n-depth": past, "n-prompt": prompt, "n-gen": decoded}
        self._command = [LLAMA_BENCH, "--offline"]
        for name, value in options.items():
            self._command += [f"--{name}", str(value)]

    def turn(self):
        time.sleep(PAUSE)
        finished = subprocess.run(self._command, capture_output=True, text=True, preexec_fn=pin)
        if finished.returncode:
            raise RowError(f"llama-bench failed: {finished.stderr.strip()}")
        (test,) = json.loads(finished.stdout)
        return statistics.median(test["samples_ns"]) / 1e9
