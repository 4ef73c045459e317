"""Attention is recognised however it is written, and its tiled kernel gives what the written ops give."""

import json
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from onnx_support import assert_agrees, floats, model
from support import Compiled, assert_close, command, lower, normal
from torch.nn.functional import scaled_dot_product_attention
from torch_support import exported

import tensorglass as tg
from tensorglass.codegen.executables import Arena
from tensorglass.explore.report.kernels import kernel_records, with_times
from tensorglass.importers.aten.tensors import array_of
from tensorglass.runtime.roofline import Roofline

LEAST = float(np.finfo(np.float32).min)


def attentions(compiled, stage="lowered"):
    functions = compiled.stage(stage).functions.values()
    return [node for function in functions for node in function.nodes if node.op == "attention"]


def assert_one_kernel_agrees(function, *inputs):
    compiled = Compiled(lower(function, *inputs), threads=2)
    assert len(attentions(compiled)) == 1
    assert_close(compiled.native(*inputs), jax.jit(function)(*inputs))
    return compiled


def heads_last(q, k, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3), v)


def keys_first(q, k, v):
    return jnp.einsum("bkhd,kbqh->hdbq", v, jax.nn.softmax(jnp.einsum("bkhd,bqhd->kbqh", k, q), axis=0))


def flat_batch(q, k, v):
    q, k, v = (x.swapaxes(1, 2).reshape(8, -1, x.shape[3]) for x in (q, k, v))
    scores = (q @ k.swapaxes(1, 2)).reshape(2, 4, 21, 10) + jnp.arange(4, dtype="f")[:, None, None] * jnp.arange(10)
    return jax.nn.softmax(scores).reshape(8, 21, 10) @ v


def heads_as_rows(q, k, v):
    scores = jnp.einsum("bqd,bkd->bqk", q.swapaxes(1, 2).reshape(2, 84, 6), k[:, :, 0]).reshape(2, 4, 21, 10)
    return jax.nn.softmax(jnp.tanh(scores / 2) * 2).reshape(2, 84, 10) @ v[:, :, 0]


def one_query(q, k, v):
    return jnp.einsum("bhk,bkhd->bhd", jax.nn.softmax(jnp.einsum("bhd,bkhd->bhk", q[:, 0], k)), v)


def grouped(q, k, v):
    lengths = np.int32([3, 10])
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True, key_value_seq_lengths=lengths)


def score_read_twice(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(scores > 0, scores, scores / 5)), v)


@pytest.mark.parametrize(
    "function", [heads_last, keys_first, flat_batch, heads_as_rows, one_query, grouped, score_read_twice]
)
def test_spellings(function):
    assert_one_kernel_agrees(function, normal(2, 21, 4, 6), normal(2, 10, 4, 6), normal(2, 10, 4, 6, seed=1))


def flax_style(q, k, v):
    scores = jnp.where(jnp.tri(21, 10, dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q, k), jnp.finfo(q.dtype).min)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


@pytest.mark.parametrize(
    ("function", "dtype", "is_optimised"),
    [(flax_style, jnp.bfloat16, False), (flax_style, jnp.bfloat16, True), (jax.nn.dot_product_attention, "f", True)],
)
def test_halves_and_the_dumps_that_xla_has_optimised(function, dtype, is_optimised):
    inputs = [normal(2, length, 4, 6, dtype=dtype, seed=seed) for seed, length in enumerate([21, 10, 10])]
    lowered = jax.jit(function).lower(*inputs)
    simplified = Compiled(tg.parse(lowered.compile().as_text() if is_optimised else lowered.as_text("hlo"))).simplified
    assert [node.op for node in simplified.entry.nodes].count("attention") == 1
    assert_close(tg.compile(simplified, "interpreter")(*inputs), function(*inputs))


def test_a_maximum_that_is_rounded_makes_no_softmax():
    def attend(q, k, v):
        scores = q @ k.T
        weights = jnp.exp(scores - scores.max(-1, keepdims=True).astype(jnp.float16).astype(jnp.float32))
        return weights / weights.sum(-1, keepdims=True) @ v

    assert not attentions(Compiled(lower(attend, normal(3, 4), normal(5, 4), normal(5, 2))), "simplified")


def test_one_bias_under_two_views():
    text = """def @main(%q: f32[5, 4], %k: f32[4, 6], %v: f32[6, 3], %bias: f32[1, 5, 6]) {
      %scores = ops.matmul(%q, %k)
      %flat: f32[5, 6] = reshape(%bias)
      %biased = add(%scores, %flat)
      %scaled = ops.multiply(%biased, %bias)
      %weights = ops.softmax(%scaled)
      %mixed = ops.matmul(%weights, %v)
      return %mixed }"""
    compiled, inputs = Compiled(tg.parse(text)), [normal(5, 4), normal(4, 6), normal(6, 3), normal(1, 5, 6)]
    assert attentions(compiled)
    assert_close(compiled.native(*inputs), compiled.interpreted(*inputs))


def test_values_that_come_from_an_exponential():
    def attend(q, k, v):
        return jnp.exp(v).T @ jax.nn.softmax(q @ k.T).T

    assert attentions(Compiled(lower(attend, normal(3, 4), normal(5, 4), normal(5, 2))), "simplified")


def test_a_written_mask_of_tiles_is_for_the_default_tile():
    text = """def @main(%q: f32[5, 4], %k: f32[300, 4], %live: pred[5, 2]) {
      %y = attention(%q, %k, %k, %live, score=@same, skips=true)
      return %y }
    def @same(%x: f32[]) { return %x }"""
    compiled, inputs = Compiled(tg.parse(text)), [normal(5, 4), normal(300, 4), np.tri(5, 2, dtype=bool)]
    assert_close(compiled.native(*inputs), compiled.interpreted(*inputs))


def random_masking(chance, queries, keys):
    """A function from scores and a given tensor to masked scores, and that tensor."""
    rows, columns = jax.lax.broadcasted_iota, np.random.default_rng(chance.randrange(99))
    shift, window = chance.choice([0, keys - queries, -5]), chance.choice([1, 30, 1000])
    given = columns.random(chance.choice([(keys,), (queries, 1), (queries, keys), (2, queries, keys)])) < 0.8
    penalty = chance.choice([-np.inf, LEAST, -1e9, -1e4])
    kinds, is_added = chance.choice([(), ("causal",), ("given",), ("causal", "given")]), chance.random() < 0.5

    def masked(scores, given):
        distance = rows(np.int32, (queries, keys), 0) + shift - rows(np.int32, (queries, keys), 1)
        visible = {"causal": (distance >= 0) & (distance < window), "given": given}
        for kind in kinds:
            hidden = jnp.where(visible[kind], 0, penalty)
            scores = scores + hidden if is_added else jnp.where(visible[kind], scores, penalty)
        return scores

    return masked, given


def test_random_masks_sizes_and_special_values(seed):
    chance = random.Random(seed)
    queries, keys = chance.choice([1, 3, 7, 17, 48, 101]), chance.choice([2, 9, 96, 200, 530])
    features, outputs = chance.choice([1, 5, 16]), chance.choice([1, 8, 20])
    masked, given = random_masking(chance, queries, keys)
    zeroes_nan = chance.random() < 0.3

    def attend(q, k, v, given):
        weights = jax.nn.softmax(masked(q @ k.swapaxes(1, 2), given))
        return (jnp.where(jnp.isnan(weights), 0, weights) if zeroes_nan else weights) @ v

    # Whole numbers, since a mask of -1e4 would make much of a difference in the last bit of a score.
    tensors = [np.rint(normal(2, *shape, seed=seed)) for shape in [(queries, features), (keys, features)]]
    tensors.append(normal(2, keys, outputs, seed=seed))
    compiled = assert_one_kernel_agrees(attend, *tensors, given)
    for number, special in enumerate(chance.choices([np.nan, np.inf, -np.inf], k=3)):
        spoilt = [x.copy() for x in tensors]
        spoilt[number][0, chance.choice([0, -1]), 0] = special
        actual, expected = compiled.native(*spoilt, given), np.asarray(jax.jit(attend)(*spoilt, given))
        assert_close(*(np.where(np.isfinite(x), x, np.nan) for x in (actual, expected)))


CAUSAL = """def @main(%q: f32[2, n, 8], %k: f32[2, m, 8], %v: f32[2, m, 4]) {
  %scores = dot(%q, %k, lhs_batch_dims=[0], rhs_batch_dims=[0], lhs_contracting_dims=[2], rhs_contracting_dims=[2])
  %row: s32[n, m] = iota(iota_dimension=0)
  %column: s32[n, m] = iota(iota_dimension=1)
  %visible = compare(%column, %row, direction="LE")
  %bias = ops.where(%visible, 0.0, -1e9)
  %masked = ops.add(%scores, %bias)
  %weights = ops.softmax(%masked)
  %mixed = ops.matmul(%weights, %v)
  return %mixed
}"""


@pytest.fixture(scope="module")
def causal():
    return Compiled(tg.parse(CAUSAL), threads=2)


def causal_inputs(n, m):
    return normal(2, n, 8), normal(2, m, 8, seed=1), normal(2, m, 4)


@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0), (1, 1), (64, 96), (65, 97), (250, 250), (5, 300)])
def test_one_kernel_serves_every_size(causal, n, m):
    assert_close(causal.native(*causal_inputs(n, m)), causal.interpreted(*causal_inputs(n, m)))


def test_every_stage_parses_back_and_runs(causal):
    inputs = causal_inputs(100, 200)
    for stage in "simplified", "lowered", "fused", "kernels":
        assert_close(tg.compile(tg.parse(causal.stage(stage).text()))(*inputs), causal.interpreted(*inputs))
    assert_close(Compiled(causal.lowered).interpreted(*inputs), causal.interpreted(*inputs))


def test_a_users_schedule_may_sum_outside_a_whole_tile_of_scores(causal):
    """Both sides of that tile vary with the loops around it, and its accumulators must hold the largest."""
    schedule = tg.Schedule().nest(4).merge("i7", "i8").reorder("k0", "i7_i8")
    program, inputs = tg.compile(causal.input, schedules={"attention_kernel": schedule}), causal_inputs(70, 100)
    assert_close(program(*inputs), causal.interpreted(*inputs))


def test_causality_empties_tiles_unless_a_score_could_outweigh_the_mask(causal):
    (node,) = attentions(causal)
    entry = causal.lowered.entry
    live = tg.compile(
        causal.lowered.map_functions(lambda f: f.with_body(f.parameters, node.operands[-1]) if f is entry else f)
    )
    queries, keys, _ = node.attributes["tile"]
    q, k, v = causal_inputs(300, 300)
    last_rows, first_columns = np.arange(0, 300, queries) + queries - 1, np.arange(0, 300, keys)
    np.testing.assert_array_equal(live(q, k, v)[0], first_columns <= last_rows[:, None])
    q[0, 0, 0] = k[0, 299, 0] = 1e5
    assert live(q, k, v).all()
    np.testing.assert_array_equal(causal.native(q, k, v)[0, 0], v[0, 299])


def test_memory_is_linear_in_the_length(causal):
    (abi,) = causal.assembly.executable(causal.options.target).routines.values()
    length = 16384
    assert Arena(abi, dict.fromkeys(causal.assembly.symbols, length), 2).bytes < 64 * length


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("decomposes", [False, True])
def test_pytorch_gives_zeros_for_a_masked_row(dtype, decomposes):
    def attend(q, k, v, mask):
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 20, 8, dtype=dtype) for heads in (4, 2, 2))
    mask = torch.ones(20, 20, dtype=torch.bool).tril(-1)
    program = exported(attend, q, k, v, mask)
    program = tg.compile(tg.load(program.run_decompositions() if decomposes else program))
    arrays = [array_of(x) for x in (q, k, v, mask)]
    ((code, _, result),) = program.dispatcher.executions(arrays)
    assert len(attentions(code.compilation)) == 1
    assert not result[0, :, 0].any()
    assert_close(result, array_of(attend(q, k, v, mask)))


def test_onnx_attention_does_not_repeat_grouped_keys():
    proto = model(
        """(float[1, 6, 1, 16] q, float[1, 2, 1, 16] k, float[1, 2, 1, 16] v, float[1, 2, 99, 16] pk,
            float[1, 2, 99, 16] pv) => (y, nk, nv) { y, nk, nv = Attention(q, k, v, "", pk, pv) }""",
        opset=23,
    )
    inputs = [
        floats(1, heads, n, 16, seed=seed) for seed, (heads, n) in enumerate([(6, 1), (2, 1), (2, 1), (2, 99), (2, 99)])
    ]
    ((code, _, _),) = assert_agrees(proto, inputs).dispatcher.executions(inputs)
    assert len(attentions(code.compilation)) == 1
    assert code.arena_bytes({}) < inputs[-1].nbytes


def test_onnx_attention_zeroes_the_rows_that_its_mask_empties():
    proto = model(
        """(float[2, 2, n, 4] q, float[2, 2, n, 4] k, float[2, 2, n, 4] v, bool[2, 1, n, n] mask) => (y) {
            y = Attention<is_causal = 1>(q, k, v, mask) }""",
        opset=23,
    )
    mask = np.ones((2, 1, 9, 9), bool)
    mask[1, ..., :3] = False  # padding on the left
    q, k, v = (floats(2, 2, 9, 4, seed=seed) for seed in range(3))
    q[1, 0, 0] = v[1, 1, 5, 0] = np.nan
    ((code, _, result),) = tg.compile(tg.load(proto)).dispatcher.executions([q, k, v, mask])
    assert len(attentions(code.compilation)) == 1
    assert not result[1, 0, :3].any()
    assert_close(result, tg.compile(tg.load(proto), "interpreter")(q, k, v, mask))


def test_onnx_softmax_in_bf16():
    text = "(bfloat16[5, 5] x) => (y) { scores = MatMul(x, x)  weights = Softmax(scores)  y = MatMul(weights, x) }"
    assert attentions(Compiled(tg.load(model(text))), "simplified")


def test_the_error_of_the_online_softmax_is_bounded():
    def attend(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    inputs = np.rint(normal(64, 32) * 2) / 8, np.rint(normal(4000, 32) * 2), normal(4000, 16)  # so scores are exact
    q, k, v = (x.astype(np.float64) for x in inputs)
    weights = np.exp(q @ k.T)
    exact = weights / weights.sum(1, keepdims=True) @ v
    ours = assert_one_kernel_agrees(attend, *inputs).native(*inputs)
    assert abs(ours - exact).max() < 1e-6 * abs(v).max()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("return %mixed", "%both = tuple(%mixed, %weights)\n return %both", "%both also needs %weights"),
        ("%weights = ops.softmax(%masked)", "%p = ops.softmax(%masked)\n %weights = sqrt(%p)", "the sqrt %weights"),
        ("ops.softmax(%masked)", "ops.softmax(%masked, axis=[1])", "does not sum over the axis of %weights"),
        ("ops.softmax(%masked)", "exponential(%masked)", "not part of a recognised softmax"),
    ],
)
def test_why_says_what_stood_in_the_way(tmp_path, old, new, reason):
    path = tmp_path / "attention.tg"
    path.write_text(CAUSAL.replace(old, new))
    for name in "scores", "weights", "mixed":
        assert reason in command("why", path, name).output


@pytest.mark.parametrize(
    ("weights", "reason"),
    [
        (lambda s: jax.nn.softmax(jnp.pad(s, [(0, 0), (0, 1)]))[:, :-1], "attention sinks"),
        (lambda s: s / (1 + jnp.exp(-s)), None),
    ],
)
def test_why_knows_sinks_and_takes_no_silu_for_an_attention(tmp_path, weights, reason):
    module = lower(lambda x: weights(x @ x) @ x, normal(4, 4))
    tg.save(module, tmp_path / "model.tg")
    answer = json.loads(command("why", tmp_path / "model.tg", module.entry.result.name, "--json").output)
    said = answer["nodes"][0]["tensorglass"]["no_attention"]
    assert reason in said if reason else said is None


def test_the_report_gives_no_share_of_the_peak_for_skipped_tiles(causal):
    costs, roofline = SimpleNamespace(flops=lambda _: 1, bytes_moved=lambda _: 1), Roofline(1, [(1 << 40, 1)])
    placements = [SimpleNamespace(kernel=kernel.name, fusion=True) for kernel in causal.assembly.kernels]
    records = kernel_records(causal, 0, placements, costs)
    timed = with_times(records, causal.native.profile(*causal_inputs(300, 300)), roofline)
    assert [record["name"] for record in timed if "shareOfLimit" not in record] == ["attention_kernel"]


def test_why_leads_from_the_scores_to_the_kernel(tmp_path):
    path = tmp_path / "attention.tg"
    path.write_text(CAUSAL)
    for name in "scores", "masked", "weights", "mixed":
        ours = json.loads(command("why", path, name, "--json").output)["nodes"][0]["tensorglass"]
        assert ours["no_attention"] is None
        assert "attention_kernel" in [kernel["kernel"] for kernel in ours["kernels"]]
