"""What many tests share."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
from click.testing import CliRunner
from jax.extend.backend import get_backend
from jaxlib import _hlo, _jax

import tensorglass as tg
from tensorglass.codegen.llvm.toolchain import host
from tensorglass.compiler import PIPELINE, Compilation, options_for
from tensorglass.ir.dtypes import FROM_NUMPY
from tensorglass.ir.targets import Target
from tensorglass.runtime.dispatch import signature_of
from tensorglass_command import main

EXAMPLES = Path(__file__).parent.parent / "examples"
BACKENDS = ["cpu", "interpreter"]
TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def narrower_targets():
    """This machine, and the older ones whose code it can also run. Vector widths differ between them."""
    targets = [host()]
    if host().has("avx512vl"):
        targets.append(replace(host(), cpu="x86-64-v3", features="+avx,+avx2,+fma"))
    if host().is_x86:
        targets.append(replace(host(), cpu="x86-64", features=""))
    return targets


def another_processor():
    return replace(host(), cpu="generic", features="")


def as_tuple(results):
    return tuple(jax.tree.leaves(results))


def pairs_of_reals(actual, expected):
    """The arrays of two results, which must agree in dtype and shape. Complex ones get a last axis for their parts."""
    for a, b in zip(as_tuple(actual), as_tuple(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        yield [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in (a, b)]


def widened(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64) if FROM_NUMPY[x.dtype].is_float else x


def assert_equal(actual, expected):
    """Equal in dtype, shape and value. All NaNs count as equal, and so do both zeros."""
    for a, b in pairs_of_reals(actual, expected):
        np.testing.assert_array_equal(widened(a), widened(b))


def assert_identical(actual, expected):
    """Equal, with zeros told apart by sign."""
    assert_equal(actual, expected)
    for pair in pairs_of_reals(actual, expected):
        if FROM_NUMPY[pair[0].dtype].is_float:
            np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in map(widened, pair)))


def assert_close(actual, expected):
    """Integers are equal, and floats agree to a few roundings of the largest."""
    for a, b in pairs_of_reals(actual, expected):
        if (tolerance := TOLERANCES.get(b.dtype.name)) is None:
            assert_identical(a, b)
            continue
        a, b = widened(a), widened(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=0))


def run_with_xla(text, *inputs):
    """HLO text, as XLA's own parser and CPU back end take it. Tuples are flat, in the inputs as in the results."""
    program = _jax.mlir.hlo_to_stablehlo(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())
    client = get_backend("cpu")
    executable = client.compile_and_load(program, client.devices()[:1], _jax.CompileOptions())
    return [np.asarray(result) for result in executable.execute([jax.device_put(x) for x in inputs])]


def assert_agrees_with_xla(text, *inputs, compare=assert_close):
    expected = run_with_xla(text, *inputs)
    for backend in BACKENDS:
        compare(run(text, *inputs, backend=backend), expected)


def lower(function, *arguments):
    return tg.parse(jax.jit(function, keep_unused=True).lower(*arguments).as_text("hlo"))


def assert_agrees_with_jax(function, *arguments, compare=assert_close):
    module, expected = lower(function, *arguments), jax.jit(function)(*arguments)
    for backend in BACKENDS:
        compare(tg.compile(module, backend, threads=2)(*as_tuple(arguments)), expected)


def run(text, *inputs, backend=None):
    return tg.compile(tg.parse(text), backend or BACKENDS[0])(*inputs)


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def integers(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def command(*arguments, input=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)


X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "xmm": Target(X86, "x86-64", "+sse2"),
    "ymm": Target(X86, "haswell", "+avx,+avx2,+fma"),
    "zmm": Target(X86, "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw,+avx512dq"),
    ".4s": Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}


STORED = sorted(Path(__file__).parent.glob("promises/version_*/*.tg"))


def dump(name, op="abs"):
    return f"""HloModule {name}, entry_computation_layout={{(f32[2]{{0}})->f32[2]{{0}}}}

%inner (a: f32[2]) -> f32[2] {{
  %a = f32[2]{{0}} parameter(0)
  ROOT %b = f32[2]{{0}} {op}(%a), metadata={{op_name="größe"}}
}}

ENTRY %main (x: f32[2]) -> f32[2] {{
  %x = f32[2]{{0}} parameter(0)
  ROOT %y = f32[2]{{0}} call(%x), to_apply=%inner
}}
"""


SEVERAL = f"{dump('one')}\n// -----\n{dump('two', 'negate')}\nnoise\n{dump('two', 'floor')}"


class Compiled(Compilation):
    """A compilation with short ways to its stages, to its trace, and to programs that run it."""

    def __init__(self, module, backend="cpu", **options):
        super().__init__(module, options_for(backend, **options))

    def __getattr__(self, name):
        if name not in PIPELINE:
            raise AttributeError(name)
        return self.stage(name)

    @cached_property
    def native(self):
        return tg.Program(self)

    @cached_property
    def interpreted(self):
        return tg.Program(Compilation(self.input, replace(self.options, backend="interpreter")))

    @cached_property
    def signature(self):
        return signature_of(self)

    @property
    def rules_fired(self):
        return {firing.rule.name for record in self.trace.passes for firing in record.firings}
