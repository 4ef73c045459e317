"""For tests of quantised products: extreme integers, and targets with each kind of dot-product instruction."""

import re

import ml_dtypes
import numpy as np
from onnx import numpy_helper
from support import TARGETS

import tensorglass as tg
from tensorglass.codegen.llvm.toolchain import assembly_text, host
from tensorglass.ir.targets import Target

DTYPES = {"s8": np.int8, "u8": np.uint8, "s16": np.int16, "s4": ml_dtypes.int4, "u4": ml_dtypes.uint4}


def codes(name, *shape, seed=0):
    """Integers of which half are at the ends of their range, where an instruction that saturates would show it."""
    info, generator = ml_dtypes.iinfo(DTYPES[name]), np.random.default_rng([seed, *shape])
    ends = generator.choice([int(info.min), int(info.max)], shape)
    anywhere = generator.integers(int(info.min), int(info.max) + 1, shape)
    return np.where(generator.random(shape) < 0.5, ends, anywhere).astype(DTYPES[name])


def with_weights(proto, **weights):
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return proto


def run_here(compilation, *inputs):
    """Kernels for any target run on this machine, with expansions in place of the instructions that it lacks."""
    is_native = compilation.options.target == host()
    return (compilation.native if is_native else tg.compile(tg.parse(compilation.kernels.text(constants=True))))(
        *inputs
    )


def random_target(choices):
    return choices.choice([host(), host(), *(DOT_TARGETS[name] for name in ("avx2", "vnni", "arm"))])


def with_features(name, cpu, features):
    return Target(TARGETS[name].triple, cpu, f"{TARGETS[name].features},{features}")


DOT_TARGETS = {
    "sse2": TARGETS["xmm"],
    "avx2": TARGETS["ymm"],
    "avx512": TARGETS["zmm"],
    "avxvnni": with_features("ymm", "alderlake", "+avxvnni"),
    "vnni": with_features("zmm", "cooperlake", "+avx512vnni,+avx512bf16"),
    "arm": with_features(".4s", "neoverse-n1", "+dotprod"),
}


def assembly_of_products(compilation):
    """Without the kernels that pack weights."""
    assembly = assembly_text(compilation.assembly.text, compilation.options.target)
    functions = re.split(r"(?m)^\s*\.type\s", assembly)
    return "".join(text for text in functions if re.search("madd|dpbus|dpwss|dpbf16|sdot", text))
