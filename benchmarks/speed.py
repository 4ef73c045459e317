"""tensorglass beside its peers. Name sections or rows to measure only those. `docs/performance.md` has the method."""

import json
import statistics
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack
from functools import cache

import engines
import numpy as np
from pretrained import EXPORTS, MODELS, one_token, sentences
from racing import THREADS, Engine, race, wanted

# Each engine's process imports this file again, so it must not import an engine itself.
RESULTS = EXPORTS.parent / "speed.json"
STARTS = 3
rows = []


@cache
def peak():
    from tensorglass.runtime.cpu.limits import measure_roofline

    return measure_roofline(THREADS).flops


def report(section, name, peer, outcome, target, flops=None):
    low, high = outcome.spread
    share = f", {flops / outcome.ours / peak():.0%} of the peak" if flops else ""
    times = f"{outcome.ours * 1e3:8.2f} ms, {peer} {outcome.theirs * 1e3:8.2f} ms"
    print(f"{section:14}{name:25}{times}: {outcome.speedup:5.2f}x ({low:.2f} to {high:.2f}){share}", flush=True)
    rows.append({"section": section, "name": name, "speedup": outcome.speedup, "spread": [low, high]})
    if outcome.speedup < target:
        print(f"  MISSED: the target is {target}x")


def report_mean(section, target):
    if speedups := [row["speedup"] for row in rows if row["section"] == section]:
        mean = statistics.geometric_mean(speedups)
        print(f"{section:14}geometric mean: {mean:.2f}x" + f"  MISSED: the target is {target}x" * (mean < target))


def onnx_models():
    import tensorglass as tg

    for name, model in (pair for pair in MODELS.items() if wanted("onnx", pair[0])):
        path, inputs = model.onnx(), model.inputs[0]
        sizes = engines.fixed_sizes(path, inputs)
        with ExitStack() as stack:
            ours = stack.enter_context(Engine(engines.ours, path, inputs))
            runtime = stack.enter_context(Engine(engines.onnx_runtime, path, inputs, sizes))
            outcomes = race(ours, runtime, stack.enter_context(Engine(engines.openvino, path, inputs)))
        (best, peer), (other, slower) = sorted(
            zip(outcomes, ["ONNX Runtime", "OpenVINO"], strict=True), key=lambda x: x[0].speedup
        )
        report("onnx", name, f"{peer:12}", best, 0.95, tg.stats(tg.load(path), sizes=sizes).flops)
        memory = f"{ours.peak_bytes >> 20} MiB, ONNX Runtime {runtime.peak_bytes >> 20} MiB"
        ratio = ours.peak_bytes / runtime.peak_bytes
        print(
            f"  {slower} takes {other.theirs * 1e3:.2f} ms. Peak memory {memory}: {ratio:.2f}"
            + "  MISSED" * (ratio > 1.25)
        )
    report_mean("onnx", 1.1)


def symbolic_sizes():
    """What one program for all sizes costs, beside our own code for just the sizes at hand."""
    cases = {f"MiniLM {b}x{n}": ("MiniLM", sentences(*[n] * b)) for b, n in [(1, 13), (1, 128), (32, 57)]}
    cases |= {name: (name, MODELS[name].inputs[0]) for name in ("GPT-2", "ResNet-50")}
    for name, (model, inputs) in (pair for pair in cases.items() if wanted("symbolic", pair[0])):
        path = MODELS[model].onnx()
        sizes = engines.fixed_sizes(path, inputs)
        with Engine(engines.ours, path, inputs) as ours, Engine(engines.ours, path, inputs, sizes) as fixed:
            report("symbolic", name, "fixed sizes", *race(ours, fixed), 0.97)


def torch_models():
    for name in (name for name in MODELS if wanted("torch.compile", name)):
        with (
            Engine(engines.torch_compile, name, "tensorglass") as ours,
            Engine(engines.torch_compile, name, "inductor") as peer,
        ):
            report("torch.compile", name, "Inductor", *race(ours, peer), 1)


def decoding():
    if wanted("decoding"):
        path, inputs = one_token()
        sizes = engines.fixed_sizes(path, inputs)
        with Engine(engines.ours, path, inputs) as ours, Engine(engines.onnx_runtime, path, inputs, sizes) as peer:
            report("decoding", "GPT-2, one token", "ONNX Runtime", *race(ours, peer), 1)


def jax_programs():
    from programs import PROGRAMS

    for name in (name for name in PROGRAMS if wanted("jax", name)):
        with Engine(engines.ours_from_jax, name) as ours, Engine(engines.xla, name) as peer:
            report("jax", name, "XLA", *race(ours, peer, bound=1e-3), 0.9)
    report_mean("jax", 1.5)


def _first_result(*arguments, cache=None):
    with Engine(*arguments, cache=cache) as engine:
        return engine.first_seconds


def starting():
    if not wanted("starting"):
        return
    path, inputs = MODELS["BERT"].onnx(), MODELS["BERT"].inputs[0]
    sizes, rounds = engines.fixed_sizes(path, inputs), []
    for _ in range(STARTS):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (_first_result(engines.ours, path, inputs, cache=folder) for _ in range(2))
        inductor = _first_result(engines.torch_compile, "BERT", "inductor")
        rounds.append((cold, inductor, warm, _first_result(engines.onnx_runtime, path, inputs, sizes)))
    cold, inductor, warm, runtime = map(statistics.median, zip(*rounds, strict=True))
    for kind, ours, peer, theirs, most in (
        ("cold", cold, "torch.compile", inductor, 0.2),
        ("warm", warm, "ONNX Runtime", runtime, 1.5),
    ):
        missed = f"  MISSED: the target is {most}" * (ours / theirs > most)
        times = f"{ours:.2f} s, {peer} {theirs:.2f} s: {ours / theirs:.2f} of its time"
        print(f"starting      BERT, {kind} cache: {times}{missed}")


def overheads():
    import tensorglass as tg

    if not wanted("overheads"):
        return
    program = tg.compile(tg.parse("def @main(%x: f32[n], %y: f32[n]) { %z = add(%x, %y) return %z }"), threads=THREADS)
    tiny, large = np.ones(8, np.float32), np.ones(1 << 22, np.float32)
    seconds = statistics.median(timeit.repeat(lambda: program(tiny, tiny), number=10_000, repeat=9)) / 10_000
    program(large, large)  # so that its threads have work
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    idle = time.process_time() - before
    print(f"overheads     a tiny call: {seconds * 1e6:.1f} us; an idle second: {idle * 1e3:.2f} ms of CPU")


if __name__ == "__main__":
    print(f"{THREADS} threads, with a peak of {peak() / 1e9:.0f} GFLOP/s")
    for section in onnx_models, symbolic_sizes, torch_models, decoding, jax_programs, starting, overheads:
        section()
    if not sys.argv[1:]:
        RESULTS.write_text(json.dumps(rows, indent=1))
