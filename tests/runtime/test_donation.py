"""With `donate`, appending to a cache does not copy it, and changes no result that a caller holds."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_support import by_runtime, floats, integers, model
from support import Compiled, assert_close, assert_identical

import tensorglass as tg
from tensorglass.compiler import STAGES
from tensorglass.kernels.memory.plans import Copy
from tensorglass.runtime.cpu.arrays import address_of


def copies_in(program, *inputs):
    """The types that the plans of a call copy."""
    assemblies = [each.code.compilation.assembly for each in program.dispatcher.executions(inputs)]
    return [action.source.type for each in assemblies for action in each.launches if isinstance(action, Copy)]


# Caches of a fixed capacity

UPDATES = {
    "ScatterND": "flat = Unsqueeze(at, last) new = ScatterND(cache, flat, rows)",
    "ScatterElements": "flat = Unsqueeze(at, both) wide = Expand(flat, shape) new = ScatterElements(cache, wide, rows)",
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("break_is_first", [True, False])
def test_an_update_is_in_place_on_either_side_of_a_graph_break(update, break_is_first):
    source = "rows" if break_is_first else "new"
    graph = f"""(float[9, 2, 4] cache, float[1, 2, 4] rows, int64[1] at) => (y, new)
        <int64[1] last = {{1}}, int64[2] both = {{1, 2}}, int64[3] shape = {{1, 2, 4}}> {{
        {"found = NonZero(rows)" * break_is_first} {UPDATES[update]} {"found = NonZero(new)" * (not break_is_first)}
        count = Size(found) scale = Cast<to = 1>(count) y = Mul({source}, scale)
    }}"""
    proto, inputs = model(graph), (floats(9, 2, 4), floats(1, 2, 4), integers(5))
    expected = by_runtime(proto, *inputs)
    program = tg.compile(tg.load(proto), donate="cache")
    assert len(program.dispatcher.executions(inputs)) == 2
    assert copies_in(program, *inputs) == []
    results = program(*inputs)
    assert results[1] is inputs[0]
    assert_identical(results, expected)


def test_a_cache_that_a_later_region_reads_is_not_overwritten():
    graph = """(float[4] cache, float[1] row, int64[1] at) => (y, new) {
        new = ScatterElements(cache, at, row) found = NonZero(new) y = Gather(cache, found)
    }"""
    proto, inputs = model(graph), (floats(4), floats(1), integers(2))
    expected = by_runtime(proto, *inputs)
    assert_identical(tg.compile(tg.load(proto), donate="cache")(*inputs), expected)


def test_other_readers_of_a_cache_run_before_its_update():
    text = """def @main(%cache: f32[100, 8], %row: f32[1, 8], %at: s32) {
      %zero = constant(0)
      %new = dynamic-update-slice(%cache, %row, %at, %zero)
      %before = ops.max(%cache)
      %all = tuple(%new, %before)
      return %all
    }"""
    inputs = floats(100, 8), np.full((1, 8), 9, np.float32), 7
    expected = tg.compile(tg.parse(text), "interpreter")(*inputs)
    program = tg.compile(tg.parse(text), donate="cache")
    assert copies_in(program, *inputs) == []
    assert_identical(program(*inputs), expected)


def test_tensor_scatter_is_in_place():
    graph = """(float[2, 3, 9, 4] cache, float[2, 3, 1, 4] rows, int64[2] at) => (y, new) {
        new = TensorScatter(cache, rows, at) y = ReduceMax(new)
    }"""
    proto, inputs = model(graph, opset=24), (floats(2, 3, 9, 4), floats(2, 3, 1, 4), integers(5, 0))
    expected = by_runtime(proto, *inputs)
    program = tg.compile(tg.load(proto), donate="cache")
    assert copies_in(program, *inputs) == []
    results = program(*inputs)
    assert results[1] is inputs[0]
    assert_identical(results, expected)


def test_index_copy_is_in_place():
    torch = pytest.importorskip("torch")

    class Step(torch.nn.Module):
        def forward(self, cache, rows, at):
            new = cache.index_copy(1, at, rows)
            return new.amax(), new

    inputs = floats(3, 9, 4), floats(3, 2, 4), integers(5, 6)
    tensors = tuple(map(torch.tensor, inputs))
    program = tg.compile(tg.load(torch.export.export(Step(), tensors)), donate="cache")
    assert copies_in(program, *inputs) == []
    results = program(*inputs)
    assert results[1] is inputs[0]
    assert_identical(results, [each.numpy() for each in Step()(*tensors)])


def grouped_attention(dtype):
    graph = f"""({dtype}[2, s, 64] qkv, {dtype}[2, 2, past, 8] k, {dtype}[2, 2, past, 8] v, int32[2] last, int32 total)
        => (y, keys, values) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
            qkv, "", "", k, v, last, total)
    }}"""
    return model(graph, domains=', "com.microsoft" : 1')


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_grouped_query_attention_updates_a_cache_with_room_and_ignores_its_unused_rows(name, dtype):
    proto = grouped_attention(name)
    qkv, k, v = (x.astype(dtype) for x in (floats(2, 1, 64), floats(2, 2, 9, 8), floats(2, 2, 9, 8, seed=1)))
    for cache in k, v:
        cache[0, :, 3:] = cache[1, :, 6:] = np.nan
    inputs = qkv, k, v, np.int32([3, 6]), np.int32(7)
    expected = by_runtime(proto, *inputs)
    program = tg.compile(tg.load(proto), donate=["k", "v"])
    assert copies_in(program, *inputs) == []
    y, keys, values = program(*inputs)
    assert keys is k and values is v
    assert np.isnan(keys[0, :, 4:]).all()
    assert_close([y, np.nan_to_num(keys), np.nan_to_num(values)], expected)


# Caches that grow


def test_grouped_query_attention_grows_a_cache_without_room():
    proto = grouped_attention("float")
    program = tg.compile(tg.load(proto), donate=["k", "v"])
    ours = theirs = [floats(2, 2, 8, 8), floats(2, 2, 8, 8, seed=1)]
    addresses = []
    for total in 9, 10, 11:
        qkv, lengths = floats(2, 1, 64, seed=total), (np.int32([total - 1] * 2), np.int32(total))
        expected, *theirs = by_runtime(proto, qkv, *theirs, *lengths)
        y, *ours = program(qkv, *ours, *lengths)
        assert_close([y, *ours], [expected, *theirs])
        addresses.append(address_of(ours[1]))
    assert len(set(addresses)) == 1


def decoder():
    """One layer of attention, whose keys grow along their last axis and whose values along the one before."""
    graph = """(float[1, 2, new, 16] x, float[1, 2, 16, old] past_k, float[1, 2, old, 16] past_v) => (y, k, v) {
        rows = MatMul(x, w) columns = Transpose<perm = [0, 1, 3, 2]>(rows)
        k = Concat<axis = 3>(past_k, columns) v = Concat<axis = 2>(past_v, x)
        scores = MatMul(x, k) weights = Softmax(scores) y = MatMul(weights, v)
    }"""
    proto = model(graph)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(16, 16) / 8, "w"))
    return proto


def test_a_decoder_gives_the_same_bits_and_rarely_moves_its_caches():
    proto = decoder()
    plain, donating = tg.compile(tg.load(proto)), tg.compile(tg.load(proto), donate=["past_k", "past_v"])
    caches = expected = [floats(1, 2, 16, 0), floats(1, 2, 0, 16)]
    moves = 0
    for step, length in enumerate([5] + [1] * 40):
        x, before = floats(1, 2, length, 16, seed=step), caches
        by_onnx_runtime = by_runtime(proto, x, *expected)
        expected_y, *expected = plain(x, *expected)
        y, *caches = donating(x, *caches)
        assert_identical([y, *caches], [expected_y, *expected])
        assert_close([y, *caches], by_onnx_runtime)
        moves += not all(map(np.shares_memory, before, caches))
    assert moves <= 7
    assert copies_in(donating, x, *caches) == []
    assert_identical(plain(x, *caches), plain(x, *expected))
    assert donating.profile(x, *caches).kernels
    assert np.shares_memory(pickle.loads(pickle.dumps(donating))(x, *caches)[1], caches[0])


APPEND = """def @main(%past: f32[n, 3], %row: f32[m, 3]) {
  %all = concatenate(%past, %row, dimensions=[0])
  return %all
}"""


def row(value):
    return np.full((1, 3), value, np.float32)


def column(cache):
    return cache[:, 0].tolist()


@pytest.fixture(scope="module")
def append():
    return tg.compile(tg.parse(APPEND), donate="past")


@pytest.fixture
def cache(append):
    """The rows 0 to 7, with room for more."""
    return append(np.concatenate([row(value) for value in range(7)]), row(7))


def test_donating_one_result_twice_forks_it(append, cache):
    first, second = append(cache, row(10)), append(cache, row(20))
    assert np.shares_memory(first, cache) and not np.shares_memory(second, cache)
    first, second = append(first, row(11)), append(second, row(21))
    assert (column(first), column(second)) == ([*range(8), 10, 11], [*range(8), 20, 21])


@pytest.mark.parametrize("part", [slice(5), slice(None), slice(1, None), slice(None, None, -1)])
def test_donating_a_slice_leaves_the_whole_alone(append, cache, part):
    rolled_back = append(cache[part], row(10))
    longer = append(cache, row(20))
    assert column(rolled_back) == [*range(8)][part] + [10]
    assert column(longer) == [*range(8), 20] and np.shares_memory(longer, cache)


def test_a_view_in_the_place_of_a_dead_result_is_not_taken_for_it(append):
    cache = append(np.zeros((7, 3), np.float32), row(1))
    reversed_rows, identity = cache[::-1], id(cache)
    del cache
    views = [reversed_rows[:] for _ in range(100)]
    impostor = next((view for view in views if id(view) == identity), views[0])
    assert column(append(impostor, row(2))) == [1, *[0] * 7, 2]


def test_no_other_update_in_place_reaches_a_later_result(append, cache):
    text = """def @main(%x: f32[n, 3], %row: f32[1, 3]) {
      %zero = constant(0)
      %y = dynamic-update-slice(%x, %row, %zero, %zero)
      return %y
    }"""
    longer = append(cache, row(8))
    assert column(tg.compile(tg.parse(text), donate="x")(cache, row(-1))) == [-1, *range(1, 8)]
    assert column(longer) == [*range(9)]


def test_a_cache_may_be_appended_to_itself(append, cache):
    assert column(append(cache, cache[:2])) == [*range(8), 0, 1]


def test_only_one_of_several_threads_appends_in_place(append, cache):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda value: append(cache, row(value)), range(16)))
    assert [column(result) for result in results] == [[*range(8), value] for value in range(16)]
    assert sum(np.shares_memory(result, cache) for result in results) == 1


def test_a_failed_call_leaves_the_cache_whole(append, cache):
    with pytest.raises(tg.Error, match=r"%row must be f32\[m, 3\]"):
        append(cache, np.zeros((1, 4), np.float32))
    with pytest.raises(tg.Error, match=r"%past must be f32\[n, 3\]"):
        append(cache[:, :2], row(0))
    assert column(append(cache, row(8))) == [*range(9)]


ENTANGLED = """def @main(%a: f32[2, n], %pair: (f32[2, 1], f32[2, 2]), %b: f32[2, n]) {
  %one = get-tuple-element(%pair, index=0)
  %two = get-tuple-element(%pair, index=1)
  %longer_b = concatenate(%b, %two, %one, dimensions=[1])
  %doubled = add(%a, %a)
  %longer_a = concatenate(%a, %two, %one, dimensions=[1])
  %other = concatenate(%a, %doubled, dimensions=[1])
  %late = multiply(%a, %b)
  %caches = tuple(%longer_a, %longer_b)
  %all = tuple(%pair, %caches, %other, %late, %longer_a, %b)
  return %all
}"""


def test_other_uses_nested_results_and_one_array_given_twice():
    module = tg.parse(ENTANGLED)
    program, reference = tg.compile(module, donate=["a", "b"]), tg.compile(module, "interpreter")
    a, b, pair = floats(2, 20), floats(2, 20, seed=1), (floats(2, 1), floats(2, 2))
    for step in range(6):
        b = a if step == 2 else b
        expected = reference(a, pair, b)
        results = program(a, pair, b)
        assert_identical(results, expected)
        assert step != 1 or all(map(np.shares_memory, (a, b), results[1]))
        a, b = results[1]
        assert not any(np.shares_memory(cache, other) for cache in (a, b) for other in results[2:])


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_prints_parses_and_runs(stage):
    module = tg.parse(Compiled(tg.parse(APPEND), donate="past").stage(stage).text(constants=True))
    past = floats(4, 3)
    inputs = [past, row(1)]
    if STAGES.index(stage) >= STAGES.index("lowered"):
        inputs = [np.pad(past, [(0, 5), (0, 0)]), row(1), np.empty((4, 0), bool)]
    for backend in "cpu", "interpreter":
        assert_identical(tg.compile(module, backend)(*inputs)[:5], np.concatenate([past, row(1)]))


def test_stats_count_the_append_alone(append):
    sizes = {"n": 1000, "m": 1}
    assert (
        tg.stats(append, sizes=sizes).bytes_moved
        < 100
        < tg.stats(tg.compile(tg.parse(APPEND)), sizes=sizes).bytes_moved
    )
