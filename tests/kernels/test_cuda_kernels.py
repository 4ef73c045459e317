"""The kernels that are scheduled for a GPU are right: under emulation, or with `--gpu hardware` on one."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulation import ptxas
from jax import lax
from random_programs import ANY_DTYPE, MIXED, Generator, random_inputs
from support import EXAMPLES, Compiled, assert_close, assert_identical, integers, lower, normal
from test_schedules import random_schedule

import tensorglass as tg
from tensorglass.codegen.cuda.backend import Cuda
from tensorglass.explore.samples import random_inputs as sample_inputs
from tensorglass.kernels.gpu import autoscheduler
from tensorglass.kernels.schedule.schedules import KernelSchedule, NestSchedule
from tensorglass.kernels.schedule.steps import Bind


def on_gpu(module, *inputs, **options):
    return tg.compile(module, "cuda", **options)(*inputs)


def interpreted(module, *inputs):
    return tg.compile(module, "interpreter")(*inputs)


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


SHUFFLES, SHARED = "shfl.sync.bfly", r"st.shared[\s\S]*bar.sync[\s\S]*ld.shared"
FAMILIES = {
    "elementwise": (lambda x, b: jnp.tanh(x) + b, [(130, 256), (256,)], 1, r"ld.global.nc.v4[\s\S]*st.global.v4"),
    "elementwise, of an odd size": (lambda x: x * x, [(131, 257)], 1, "ld.global.nc.b32"),
    "rows": (lambda x: x.sum(1), [(70, 1000)], 1, SHUFFLES),
    "short rows": (lambda x: x.max(1), [(333, 24)], 1, SHUFFLES),
    "columns": (lambda x: x.sum(0), [(500, 70)], 1, SHARED),
    "few columns": (lambda x: x.sum(0), [(900, 4)], 1, SHUFFLES),
    "everything": (lambda x: x.sum(), [(701, 999)], 2, SHUFFLES),
    "long columns": (lambda x: x.min(0), [(9001, 33)], 2, SHARED),
    "softmax": (jax.nn.softmax, [(20, 1000)], 1, SHUFFLES),
    "layer norm": (layer_norm, [(3, 7, 768), (768,)], 1, SHUFFLES),
    "transpose": (lambda x: x.transpose(0, 2, 1) + 1, [(2, 75, 100)], 1, SHARED),
    "product": (lambda a, b: jnp.maximum(a @ b, 0), [(70, 100), (100, 90)], 1, SHARED),
    "product with a long sum": (lambda a, b: a.T @ b, [(5000, 9), (5000, 20)], 2, SHARED),
    "convolution": (convolve, [(2, 13, 11, 5), (3, 3, 5, 24)], 2, SHARED),
    "gather": (lambda x, at: x[(at * 30).astype(np.int32)], [(50, 64), (300,)], 1, "ld.global.nc"),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_kernels(name):
    function, shapes, functions, instructions = FAMILIES[name]
    inputs = [normal(*shape) for shape in shapes]
    compilation = Compiled(module := lower(function, *inputs), "cuda")
    assert_close(on_gpu(module, *inputs), jax.jit(function)(*inputs))
    ptx = compilation.assembly.code(compilation.options.target)[0].decode()
    assert ptx.count(".entry") == functions and re.search(instructions, ptx)
    assert not re.search(r"[1-9]\d* bytes (stack frame|spill)", ptxas.assemble(compilation))


def test_a_scatter_is_shared_out_by_its_targets_and_keeps_its_order():
    def function(x, at, updates):
        return x.at[at].set(updates), x.at[at].add(updates)

    inputs = normal(40, 9), integers(600, low=-5, high=50), normal(600, 9)
    compilation = Compiled(module := lower(function, *inputs), "cuda")
    assert_identical(on_gpu(module, *inputs), interpreted(module, *inputs))
    assert compilation.kernels.text().count("% 127") >= 2


@pytest.mark.parametrize("name", ["transformer_step", "convnet_gradient"])
def test_whole_programs(name):
    compilation = Compiled(module := tg.load(EXAMPLES / f"{name}.hlo"), "cuda")
    inputs = sample_inputs(compilation.signature, {}).arguments
    for actual, expected in zip(on_gpu(module, *inputs), tg.compile(module)(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    ptxas.assemble(compilation)


def test_random_programs(seed, monkeypatch):
    """Some are scheduled as if they were large."""
    choices = random.Random(seed)
    monkeypatch.setattr(autoscheduler, "_FEWEST_TERMS", choices.choice([1, autoscheduler._FEWEST_TERMS]))
    monkeypatch.setattr(autoscheduler, "_BUSY_THREADS", choices.choice([64, 4096, autoscheduler._BUSY_THREADS]))
    options = [{}, {"among": ANY_DTYPE}, {"symbolic": True}, {"extents": (*MIXED, 0, 0)}][seed % 4]
    module = Generator(seed, **options).program(8)
    program = tg.compile(module, "cuda")
    for n, m in [(19, 16), (0, 3), (137, 2)] if "symbolic" in options else [(0, 0)]:
        inputs = random_inputs(module, seed, n=n, m=m)
        assert_identical(program(*inputs), interpreted(module, *inputs))


def bound_at_random(is_in_rows, choices):
    def share_out(attempt, schedule_now):
        for position in range(0 if is_in_rows else choices.randrange(3)):
            attempt(lambda names, position=position: Bind(names[position % len(names)], "block"))
        start = choices.randrange(len(schedule_now().loops) + 1)
        for position in range(start, start + choices.randrange(1, 4)):
            attempt(lambda names, position=position: Bind(names[position % len(names)], "thread"))

    return share_out


def test_random_legal_schedules_give_the_same_results(seed, monkeypatch):
    choices = random.Random(seed)

    def choose(_, algorithm):
        row = algorithm.row
        nests = (
            random_schedule(NestSchedule.of(x, row), choices, bound_at_random(row, choices)) for x in algorithm.nests
        )
        return KernelSchedule(algorithm, tuple(nests), row and NestSchedule.of_rows(row).then(Bind("row", "block")))

    monkeypatch.setattr(Cuda, "schedule", choose)
    module = Generator(seed, symbolic=seed % 4 == 0, most_elements=3000).program(5)
    inputs = random_inputs(module, seed, n=11, m=6)
    assert_identical(on_gpu(module, *inputs), interpreted(module, *inputs))


@pytest.mark.parametrize("function", [lambda x: x.sum(1), lambda x: x.T], ids=["shuffles", "shared memory"])
def test_printed_kernels_mean_the_same_on_every_back_end(function):
    x = integers(17, 35)
    text = Compiled(lower(function, x), "cuda").kernels.text(constants=True)
    assert "barrier" in text and tg.parse(text).text(constants=True) == text
    for backend in "interpreter", "cpu", "cuda":
        assert_identical(tg.compile(tg.parse(text), backend)(x), np.asarray(jax.jit(function)(x)))


def test_a_users_schedule():
    a, b = integers(40, 24), integers(24, 50)
    steps = tg.Schedule().split("i0", 8).split("i1", 32).reorder("i0o", "i1o", "i0i", "i1i")
    steps = (
        steps.bind("i0o", "block").bind("i1o", "block").bind("i0i", "thread").bind("i1i", "thread").stage("b", "i0i")
    )
    module = tg.parse("def @main(%a: s32[40, 24], %b: s32[24, 50]) { %c = ops.matmul(%a, %b) return %c }")
    assert_identical(on_gpu(module, a, b, schedules={"c": steps}), a @ b)
    assert "shared %b.staged" in Compiled(module, "cuda", schedules={"c": str(steps)}).kernels.text()


@pytest.mark.parametrize(
    ("target", "steps", "reason"),
    [
        ("cuda", "parallelize(i0)", "shares i0 out with bind"),
        ("cpu", "bind(i0, block)", "shares i0 out with parallelize"),
        ("cuda", "bind(i0, warp)", "i0 can be bound to block or thread, not to warp"),
        ("cuda", "bind(i1, block)", "the block loop i1 is inside i0, which is not block"),
        ("cuda", "reorder(k0, i0, i1) bind(k0, block)", "blocks cannot combine their totals"),
        ("cuda", "bind(i0, thread) bind(k0, thread)", "not next to the other loops"),
        ("cuda", "bind(i0, thread) bind(i1, thread)", "2000 threads, over 1024"),
        ("cuda", "split(k0, 8) bind(k0i, thread)", "k0i must be outside k0o"),
        ("cuda", "bind(i0, block) stage(a, i0)", "nothing can come before the block loop i0"),
    ],
)
def test_illegal_bindings(target, steps, reason):
    module = tg.parse("def @main(%a: s32[40, 24], %b: s32[24, 50]) { %c = ops.matmul(%a, %b) return %c }")
    with pytest.raises(tg.Error, match=reason):
        _ = Compiled(module, target, schedules={"c": steps}).kernels
