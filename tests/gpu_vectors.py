"""Runs a file of conformance vectors through the CUDA back end: under emulation, or with --hardware on a GPU.

Each line of the file, which may be gzipped, is JSON with a `name`, the text of an `hlo` module, and lists of `inputs`
and `expected` results. An array there has a `dtype`, a `shape`, and its `data` in base 64.
"""

import argparse
import base64
import gzip
import json
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
from emulation import cupy, ptxas
from support import Compiled

import tensorglass as tg

_TOLERANCES = {
    "bfloat16": 4e-2,
    "float16": 5e-3,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-9,
    "complex128": 1e-9,
}


def _array(record):
    dtype = np.dtype(getattr(ml_dtypes, record["dtype"], record["dtype"]))
    return np.frombuffer(base64.b64decode(record["data"]), dtype).reshape(record["shape"])


def _agrees(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if (tolerance := _TOLERANCES.get(expected.dtype.name)) is None:
        return actual.tobytes() == expected.tobytes()
    actual, expected = (
        x.astype(np.result_type(np.float64, x.dtype if x.dtype.kind == "c" else bool)) for x in (actual, expected)
    )
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, tolerance, tolerance * min(1, largest), equal_nan=True)


def outcome(vector, form):
    try:
        module = tg.parse(vector[form])
        results = tg.compile(module, "cuda")(*map(_array, vector["inputs"]))
        ptxas.assemble(Compiled(module, "cuda"))
    except tg.Error as error:
        return "refused", error.message
    except Exception as error:
        return "failed", repr(error)
    results, expected = results if isinstance(results, tuple) else (results,), list(map(_array, vector["expected"]))
    is_right = len(results) == len(expected) and all(map(_agrees, results, expected))
    return "passed" if is_right else "wrong", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--form", default="hlo", help="the key of the module's text")
    parser.add_argument("--hardware", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    options, counts = parser.parse_args(), Counter()
    with (gzip.open if options.file.endswith(".gz") else open)(options.file, "rt") as file:
        vectors = list(map(json.loads, file))
    with ProcessPoolExecutor(options.jobs, initializer=None if options.hardware else cupy.install) as pool:
        for vector, (result, detail) in zip(
            vectors, pool.map(partial(outcome, form=options.form), vectors), strict=True
        ):
            counts[result] += 1
            if result != "passed":
                print(result, vector["name"], detail[:200], flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()), f"of {len(vectors)}")
    return bool(counts["wrong"] or counts["failed"] or not counts["passed"])


if __name__ == "__main__":
    sys.exit(main())
