"""ONNX's own node tests, on native code. Run it for a summary, and with --table to write the manual's coverage page."""

import argparse
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator
from onnx_support import by_runtime

import tensorglass as tg
from tensorglass import onnx_backend

RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
OUTCOMES = ("passed", "refused", "random", "disputed", "wrong", "crashed")
DISPUTED = {"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
"""Cases whose data follows a rule that ONNX Runtime and PyTorch do not. They must give what ONNX Runtime does.

The data counts what the last window of an `AveragePool` overhangs as if it were padding.
"""


@cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def _compare(case, run):
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(_arrays(expected), run(_arrays(inputs)), rtol=case.rtol, atol=case.atol)


def _reference_passes(case):
    names = [value.name for value in case.model.graph.input]
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            _compare(
                case, lambda inputs: ReferenceEvaluator(case.model).run(None, dict(zip(names, inputs, strict=True)))
            )
    except Exception:
        return False
    return True


def _agrees_with_runtime(case):
    program = onnx_backend.prepare(case.model)
    try:
        for inputs, _ in case.data_sets:
            expected = by_runtime(case.model, *_arrays(inputs))
            Runner.assert_similar_outputs(expected, program.run(_arrays(inputs)), rtol=case.rtol, atol=case.atol)
    except AssertionError:
        return False
    return True


def outcome(name):
    """One of `OUTCOMES`, and the reason. A disputed case is in `DISPUTED`, or `onnx.reference` fails it too."""
    case = cases()[name]
    try:
        _compare(case, onnx_backend.prepare(case.model).run)
    except tg.Error as error:
        return "random" if "random numbers" in error.message else "refused", error.message
    except AssertionError as error:
        if any(node.op_type in RANDOM_OPS for node in case.model.graph.node):
            return "random", "it runs, but its numbers are not those of the test data"
        if "onnx/backend" in traceback.format_exc():
            is_disputed = _agrees_with_runtime(case) if name in DISPUTED else not _reference_passes(case)
            return "disputed" if is_disputed else "wrong", " ".join(str(error).split())
        return "crashed", traceback.format_exc()
    except Exception:
        return "crashed", traceback.format_exc()
    return ("wrong", "it gives the disputed data") if name in DISPUTED else ("passed", "")


def op_of(name):
    """That which the case is about, even if it has only the op's function body."""
    nodes = cases()[re.sub(r"_expanded(_ver\d+)?$", "", name) if "_expanded" in name else name].model.graph.node
    return next((node.op_type for node in nodes if node.op_type != "Constant"), "Constant")


def table(results):
    totals, by_op = Counter(kind for kind, _ in results.values()), defaultdict(list)
    for name, result in results.items():
        by_op[op_of(name)].append(result)
    whole = [f"{op} ({len(xs)})" for op, xs in sorted(by_op.items()) if all(kind == "passed" for kind, _ in xs)]
    lines = [
        "# ONNX coverage",
        "",
        f"`make onnx` runs the node tests of onnx {onnx.__version__} on native code, at their own tolerances,",
        "and writes this page.",
        "A case counts under the op that it is about, also when it holds that op's function body instead.",
        "A case is disputed if `onnx.reference` fails it too, or if ONNX Runtime and PyTorch agree against its data.",
        "",
        "| Cases | Passed | Refused by name | Random ops | Disputed | Wrong | Crashed |",
        "|---|---|---|---|---|---|---|",
        f"| {len(results):,} | {' | '.join(f'{totals[kind]:,}' for kind in OUTCOMES)} |",
        "",
        "## Ops that pass every case",
        "",
        ", ".join(whole) + ".",
        "",
        "## Other ops",
        "",
        "| Op | Passed | The most frequent refusal |",
        "|---|---|---|",
    ]
    for op, xs in sorted(by_op.items()):
        if reasons := Counter(
            reason if kind in ("refused", "random") else kind for kind, reason in xs if kind != "passed"
        ):
            reason = reasons.most_common(1)[0][0].replace("|", "/")
            lines.append(f"| {op} | {len(xs) - reasons.total()} of {len(xs)} | {reason} |")
    for kind, title in ("random", "Random ops"), ("disputed", "Disputed cases"):
        if names := [f"`{name}`" for name, result in results.items() if result[0] == kind]:
            lines += ["", f"## {title}", "", ", ".join(names) + "."]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of cases")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="also list refusals")
    options = parser.parse_args()
    names = [name for name in cases() if re.search(options.pattern, name)]
    with ProcessPoolExecutor(options.jobs) as pool:
        results = dict(zip(names, pool.map(outcome, names, chunksize=4), strict=True))
    for name, (kind, reason) in results.items():
        if kind in ("wrong", "crashed") or (options.verbose and kind != "passed"):
            print(f"{name}: {kind}: {reason[-700:] if kind == 'crashed' else reason[:300]}")
    totals = Counter(kind for kind, _ in results.values())
    print(", ".join(f"{totals[kind]} {kind}" for kind in OUTCOMES))
    if options.table:
        options.table.write_text(table(results))
    return bool(totals["wrong"] or totals["crashed"])


if __name__ == "__main__":
    sys.exit(main())
