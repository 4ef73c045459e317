"""`tensorglass run`."""

import math
from dataclasses import asdict
from typing import Any

import click
import numpy as np

from tensorglass.cli.console import (
    FAILED,
    json_option,
    module_option,
    read_module,
    size_option,
    threads_option,
    write_json,
    write_table,
)
from tensorglass.cli.options import call_for, inputs_option
from tensorglass.cli.outputs import check_outputs
from tensorglass.compiler import BACKENDS, Compilation, options_for
from tensorglass.explore import samples
from tensorglass.explore.verification import Coverage, bound_of, compare_all, coverage_of, interpret
from tensorglass.formats.files import Choice
from tensorglass.formats.writing import Format, format_for
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.ir.locations import without_folder
from tensorglass.ir.types import TensorType
from tensorglass.ir.values import arrays_in, map_arrays
from tensorglass.runtime import profiles
from tensorglass.runtime.dispatch import Dispatcher, signature_of

_VALUES_SHOWN = 4


@click.command()
@click.argument("file")
@module_option
@inputs_option
@click.option("--output", metavar="Y.npz", help="Save the results.")
@size_option
@click.option("--backend", type=click.Choice(BACKENDS), default="cpu", show_default=True)
@threads_option
@click.option("--verify", is_flag=True, help="Compare with the interpreter on the unoptimised graph.")
@click.option("--profile", is_flag=True, help="Time each kernel.")
@json_option
@click.pass_context
def run(
    context: click.Context,
    file: str,
    module: Choice,
    inputs: str | None,
    output: str | None,
    sizes: dict[str, int],
    backend: str,
    threads: int | None,
    verify: bool,
    profile: bool,
    as_json: bool,
) -> None:
    """Compile a program and run it."""
    if backend == "interpreter" and (verify or profile):
        raise click.UsageError("--verify and --profile are for native code, not for the interpreter")
    if output:
        check_outputs([output], file, [inputs], prints=True)
        format_for(output, [Format.NPZ])
    compilation = Compilation(read_module(file, module), options_for(backend, threads=threads))
    call = call_for(signature_of(compilation), inputs, sizes)
    executions = Dispatcher(compilation).executions(call.arguments)
    report: dict[str, Any] = {"sizes": {str(symbol): size for symbol, size in call.sizes.items()}}
    result = map_arrays(executions[-1].result, np.asarray)  # it may be on a GPU
    if output:
        samples.write_outputs(output, list(arrays_in(result)))
    report["outputs"] = [_describe(array) for array in arrays_in(result)]
    if verify:
        expected = interpret(compilation.input, call.arguments)
        report["verification"] = _verdict(result, expected, bound_of(compilation))
    if profile:
        report["profile"] = asdict(profiles.profile(executions))
    (write_json if as_json else _write_report)(report)
    context.exit(FAILED if verify and not report["verification"]["passed"] else 0)


def _describe(result: Array) -> dict[str, str]:
    first = result.reshape(-1)[:_VALUES_SHOWN]
    dtype = dtypes.FROM_NUMPY[result.dtype]
    values = [f"{x:.6g}" if dtype.kind in Kind.INEXACT else str(x).lower() for x in first.tolist()]
    preview = ", ".join(values + ["..."] * (result.size > _VALUES_SHOWN))
    return {"type": str(TensorType(dtype, result.shape)), "preview": preview}


def _verdict(actual: Any, expected: Any, bound: float) -> dict[str, Any]:
    comparisons, coverage = compare_all(actual, expected, bound), coverage_of(expected)
    failures = [{"output": number, "reason": x.complaint} for number, x in enumerate(comparisons) if x.complaint]
    largest = max((comparison.error for comparison in comparisons), default=0.0)
    return {
        "passed": not failures and not coverage.is_vacuous,
        "largest_error": largest if math.isfinite(largest) and not coverage.is_vacuous else None,
        "bound": bound,
        "failures": failures,
        **asdict(coverage),
    }


def _write_report(report: dict[str, Any]) -> None:
    if report["sizes"]:
        click.echo("with " + ", ".join(f"{name}={size}" for name, size in report["sizes"].items()))
    rows = [(str(number), x["type"], x["preview"]) for number, x in enumerate(report["outputs"])]
    write_table([" output", "type", "values"], rows)
    if profile := report.get("profile"):
        _write_profile(profile)
    if verdict := report.get("verification"):
        _write_verdict(verdict)


def _write_profile(profile: dict[str, Any]) -> None:
    def row(entry: dict[str, Any]) -> list[str]:
        sources, more = "".join(map(without_folder, entry["sources"][:1])), len(entry["sources"]) - 1
        times = [
            f"{entry['seconds'] * 1e6:.1f}",
            f"{entry['seconds'] / (total or 1):.1%}",
            str(entry["calls"]),
        ]
        return [
            *times,
            entry["kernel"] + (f", by {entry['library']}" if entry["library"] else ""),
            sources + f" and {more} more" * (more > 0),
            entry["result"],
            " ".join(entry["ops"]),
        ]

    kernels = profile["kernels"]
    total, calls = (sum(entry[key] for entry in kernels) for key in ("seconds", "calls"))
    click.echo()
    write_table([" us", " share", " calls", "kernel", "source", "result", "ops"], map(row, kernels))
    arena = f"{profile['arena_bytes']:,} bytes of arena"
    click.echo(f"total: {total * 1e3:.3f} ms in {calls} launches, with {arena} and threads={profile['threads']}")


def _write_verdict(verdict: dict[str, Any]) -> None:
    click.echo()
    for failure in verdict["failures"]:
        click.echo(f"{click.style('differs:', fg='red', bold=True)} output {failure['output']}: {failure['reason']}")
    coverage = Coverage(verdict["values"], verdict["not_finite"])
    if coverage.is_vacuous and not verdict["failures"]:
        click.echo(f"{click.style('not verified:', fg='red', bold=True)} nothing could be compared, since {coverage}")
    elif coverage.not_finite:
        click.echo(f"in the interpreter's results, {coverage}")
    if verdict["passed"]:
        share = "{largest_error:.1e} of its output's magnitude; the bound is {bound:.0e}".format(**verdict)
        click.echo(f"{click.style('verified:', fg='green', bold=True)} the largest error is {share}")
