"""tensorglass beside its peers on models as they are shipped: 8 bits, 4 bits, halves, long sequences and decoders.

Give words to measure only the rows that match them all, and set `ROUNDS` for fewer rounds. `docs/performance.md` has
the method.
"""

import statistics
import sys
from contextlib import ExitStack
from functools import partial

import engines
import numpy as np
import shipped_files as files
from llama_bench import LlamaBench
from pretrained import MODELS, image, sentences, tokens
from racing import THREADS, Engine, RowError, race, take_turns, verify, wanted

# Each engine's process imports this file again, so it must not import an engine itself.
PAST, DECODED, PROMPT, SHORT_PROMPT = 255, 64, 128, 16
LLVM_MIB = 100
"""By how much our peak memory may exceed ONNX Runtime's."""
ERROR_RATIO = 1.25
"""How many times the peer's rounding error ours may be."""


def missed(is_missed, target):
    return f"  MISSED: the target is {target}" if is_missed else ""


def report(outcomes, target, count=1):
    """Print the speedup over the fastest peer, then the others. Times are for one of the `count` steps in a call."""
    ranked = sorted(outcomes.items(), key=lambda pair: pair[1].speedup)
    for rank, (peer, outcome) in enumerate(ranked):
        low, high = outcome.spread
        times = f"ours {outcome.ours / count * 1e3:.2f} ms, {peer} {outcome.theirs / count * 1e3:.2f} ms"
        verdict = missed(rank == 0 and outcome.speedup < target, f"{target}x")
        print(f"  {times}: {outcome.speedup:.2f}x ({low:.2f} to {high:.2f}){verdict}")


def report_memory(ours, runtime):
    own, theirs = ours.peak_bytes >> 20, runtime.peak_bytes >> 20
    verdict = missed(own > theirs + LLVM_MIB, f"{theirs + LLVM_MIB} MiB")
    print(f"  peak memory: ours {own} MiB, ONNX Runtime {theirs} MiB{verdict}")


def report_first_call(ours, peer, name):
    """Later calls repeat the lengths of the first, so only this shows what a length costs when it is new."""
    own, theirs = (statistics.median(engine.first_token_seconds) * 1e3 for engine in (ours, peer))
    print(f"  the median token at a length not seen before: ours {own:.2f} ms, {name} {theirs:.2f} ms")


def rms_error(results, reference):
    """The root mean square of the errors, each as a share of the root mean square of its own result."""
    shares = []
    for actual, expected in zip(results, reference, strict=True):
        actual, expected = np.asarray(actual, float), np.asarray(expected, float)
        if actual.shape != expected.shape:
            raise RowError(f"a result has the shape {actual.shape}, not {expected.shape}")
        shares.append(np.mean((actual - expected) ** 2) / np.mean(expected**2))
    return np.sqrt(np.mean(shares))


def verify_rounding(ours, peer, reference):
    """Check that we are about as near as the peer is to the `reference`, the results of a model that rounds less.

    Two right engines need not agree with each other: a value near a rounding boundary falls either way, and later
    layers amplify the step. Their errors are alike in size, though, and a wrong scale, zero point or sum adds to ours.
    """
    own, theirs = rms_error(ours.results, reference), rms_error(peer.results, reference)
    print(f"  error: ours {own:.2e}, the peer's {theirs:.2e}")
    if not own <= ERROR_RATIO * theirs:
        raise RowError(f"our error is over {ERROR_RATIO} times the peer's")


def onnx_peers(path, inputs):
    """The function that prepares each peer, with its arguments."""
    sizes = engines.fixed_sizes(path, inputs)
    return {
        "ONNX Runtime": (engines.onnx_runtime, path, inputs, sizes),
        "ONNX Runtime with exact sums": (engines.onnx_runtime, path, inputs, sizes, True),
        "OpenVINO": (engines.openvino, path, inputs),
    }


def race_file(path, inputs, target, peer_names=("ONNX Runtime", "OpenVINO"), original=None):
    """Race on an ONNX file. The first peer is ONNX Runtime. A file that rounds is checked against its `original`."""
    recipes = onnx_peers(path, inputs)
    with ExitStack() as stack:
        ours = stack.enter_context(Engine(engines.ours, path, inputs))
        peers = [stack.enter_context(Engine(*recipes[name])) for name in peer_names]
        if original:
            verify_rounding(ours, peers[0], engines.onnx_runtime(original, inputs, {})())
            outcomes = take_turns(ours, *peers)
        else:
            outcomes = race(ours, *peers)
    report(dict(zip(peer_names, outcomes, strict=True)), target)
    report_memory(ours, peers[0])


def minilm_8_bits():
    race_file(files.minilm_8_bits(), sentences(128), 1.05, ["ONNX Runtime"], original=MODELS["MiniLM"].onnx())


def saturates(prepare, *arguments):
    """Whether an engine is wrong on the saturating convolution, in which each sum has 576 terms of 1."""
    with Engine(prepare, *arguments) as engine:
        return not np.allclose(engine.results[0], 576 - 64 * (np.arange(36) == 0).reshape(6, 6), rtol=0.01)


def resnet_8_bits():
    probe = files.saturating_convolution(), files.saturating_inputs()
    if saturates(engines.ours, *probe):
        raise RowError("our sums saturate")
    recipes = onnx_peers(*probe)
    exact = [name for name, recipe in recipes.items() if not saturates(*recipe)]
    print(f"  left out, since their sums saturate here: {', '.join(x for x in recipes if x not in exact) or 'none'}")
    race_file(files.resnet_qdq(), image(), 1.15, exact, original=MODELS["ResNet-50"].onnx())


def minilm_f16():
    race_file(files.minilm_f16(), sentences(128), 1.0, original=MODELS["MiniLM"].onnx())


def minilm_optimised():
    race_file(files.minilm_optimised(), sentences(128), 1.0)


def minilm_512():
    race_file(MODELS["MiniLM"].onnx(), sentences(512), 1.0)


def minilm_long():
    race_file(files.minilm_long(), sentences(files.LONG), 1.0)


def memory_growth():
    """Weights and LLVM hide the growth in a process's peak, so this compares the memory for a call's temporaries."""
    import tensorglass as tg

    module, lengths = tg.load(files.minilm_long()), (512, files.LONG)
    short, long = (tg.compile(module, threads=THREADS).profile(**sentences(n)).arena_bytes for n in lengths)
    linear = lengths[1] / lengths[0]
    verdict = missed(long > 1.1 * linear * short, f"{linear:g} times, within a tenth")
    print(f"  {short / 2**20:.1f} MiB, then {long / 2**20:.1f} MiB: {long / short:.2f} times{verdict}")


def decoding_arguments(path):
    text = tokens(1, PAST + DECODED)
    return path, engines.empty_cache(path), text[:, :PAST], text[:, PAST:]


def decoding_f32():
    arguments = decoding_arguments(files.smollm2())
    with (
        Engine(engines.ours_decoding, *arguments) as ours,
        Engine(engines.onnx_runtime_decoding, *arguments) as runtime,
    ):
        verify(ours, runtime)
        report({"ONNX Runtime": take_turns(ours, runtime)[0]}, 1.25, DECODED)
    report_first_call(ours, runtime, "ONNX Runtime")
    report_memory(ours, runtime)


def race_4_bits(ours, runtime, llama, target, count=1):
    """The target is set against llama.cpp alone."""
    against_runtime, against_llama = take_turns(ours, runtime, llama)
    report({"llama.cpp": against_llama}, target, count)
    report({"ONNX Runtime": against_runtime}, 0, count)
    report_memory(ours, runtime)


def decoding_4_bits():
    llama = LlamaBench(files.smollm2_gguf(), past=PAST, decoded=DECODED)
    # Against the f32 model, the weights' own error would hide most faults. So the reference has the same weights.
    reference = engines.onnx_runtime_decoding(*decoding_arguments(files.smollm2_4_bits_f32_activations()))()
    arguments = decoding_arguments(files.smollm2_4_bits())
    with (
        Engine(engines.ours_decoding, *arguments) as ours,
        Engine(engines.onnx_runtime_decoding, *arguments) as runtime,
    ):
        verify_rounding(ours, runtime, reference)
        race_4_bits(ours, runtime, llama, 1.2, DECODED)
    report_first_call(ours, runtime, "ONNX Runtime")


def prompt_4_bits():
    llama, path = LlamaBench(files.smollm2_gguf(), prompt=PROMPT, repetitions=3), files.smollm2_4_bits()
    inputs = {"tokens": tokens(1, PROMPT)} | engines.empty_cache(path)
    reference = engines.onnx_runtime(files.smollm2_4_bits_f32_activations(), inputs, {})()
    with Engine(engines.ours, path, inputs) as ours, Engine(*onnx_peers(path, inputs)["ONNX Runtime"]) as runtime:
        verify_rounding(ours, runtime, reference)
        race_4_bits(ours, runtime, llama, 1.1)


def generate_bf16():
    text = np.split(tokens(1, SHORT_PROMPT + DECODED), [SHORT_PROMPT], axis=1)
    reference = engines.torch_generate(files.SMOLLM2, "float32", None, *text)()
    in_bf16 = partial(Engine, engines.torch_generate, files.SMOLLM2, "bfloat16")
    with in_bf16("tensorglass", *text) as ours, in_bf16(None, *text) as eager:
        verify_rounding(ours, eager, reference)
        report({"eager mode": take_turns(ours, eager)[0]}, 1.5, DECODED)
    report_first_call(ours, eager, "eager mode")


ROWS = {
    "encoder: MiniLM in int8, dynamic quantisation": minilm_8_bits,
    "convnet: ResNet-50 in int8, QDQ": resnet_8_bits,
    "encoder: MiniLM in f16": minilm_f16,
    "encoder: MiniLM after the transformer optimiser": minilm_optimised,
    "long encoder: MiniLM over 512 positions": minilm_512,
    f"long encoder: MiniLM with a lengthened position table, over {files.LONG} positions": minilm_long,
    "long encoder: growth of our temporaries, at four times the length": memory_growth,
    f"decoding: SmolLM2 in f32, each of {DECODED} tokens after {PAST}": decoding_f32,
    f"decoding: SmolLM2 in int4, each of {DECODED} tokens after {PAST}": decoding_4_bits,
    f"prompt: SmolLM2 in int4, {PROMPT} tokens": prompt_4_bits,
    f"generate() under torch.compile: SmolLM2 in bf16, each of {DECODED} tokens after {SHORT_PROMPT}": generate_bf16,
}


def main():
    """Measure the wanted rows. One that fails does not stop the rest, but the exit status tells of it."""
    names, failures = [name for name in ROWS if wanted(name)], 0
    if not names:
        return "No row matches all of those words. The rows are:\n  " + "\n  ".join(ROWS)
    sys.stdout.reconfigure(line_buffering=True)
    for name in names:
        print(name)
        try:
            ROWS[name]()
        except RowError as error:
            print(f"  FAILED: {error}")
            failures += 1
    return f"{failures} of {len(names)} rows failed" if failures else None


if __name__ == "__main__":
    sys.exit(main())
