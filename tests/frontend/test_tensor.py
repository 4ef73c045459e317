"""The lazy tensor, its schedules and views, and `jit`."""

import random
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from support import Compiled, assert_close, assert_identical, normal

import tensorglass as tg
from tensorglass import Tensor, View, ops
from tensorglass.codegen.assembly import Assembly
from tensorglass.kernels.memory.plans import KernelLaunch, plan


def test_views_and_arithmetic_are_one_kernel_and_no_copy(monkeypatch):
    tensor = (Tensor.arange(12).reshape(3, 4).T[::-1] + 1) * 2
    with monkeypatch.context() as patch:
        patch.delattr(Assembly, "executable")  # so a schedule runs nothing
        (kernel,) = tensor.schedule()
    assert (kernel.loads, kernel.stores[0].views) == ((), (View((4, 3), (3, 1)),))
    assert [type(action) for action in plan(Compiled(tensor.module()).kernels).actions] == [KernelLaunch]
    assert_identical(tensor.numpy(), (np.arange(12, dtype=np.int32).reshape(3, 4).T[::-1] + 1) * 2)
    assert tensor.schedule() == []


@pytest.mark.parametrize(
    ("change", "views"),
    [
        (lambda x: x, [View((3, 4), (4, 1))]),
        (lambda x: x.T[::-1], [View((4, 3), (-1, 4), 3)]),
        (lambda x: x[1:, None, ::2], [View((2, 1, 2), (4, 0, 2), 4)]),
        (lambda x: x[0].broadcast_to((5, 4)), [View((5, 4), (0, 1))]),
        (lambda x: x.pad(((1, 0), (0, 2))), [View((4, 6), (4, 1), -4, ((1, 4), (0, 4)))]),
        (lambda x: x.T.reshape(2, 6), [View((4, 3), (1, 4)), View((2, 6), (6, 1))]),
    ],
)
def test_the_views_of_a_load(change, views):
    ((load,),) = (kernel.loads for kernel in (change(Tensor(normal(3, 4))) + 1).schedule())
    assert list(load.views) == views
    assert load.views[0].contiguous == (views == [View((3, 4), (4, 1))])


def test_a_schedule_lists_each_kernel_in_order():
    x = Tensor(normal(40, 40))
    first, second = ops.softmax(ops.relu(x @ x.T)).schedule()
    assert (first.name, second.name) == ("dot_kernel", "reduce_kernel")
    assert [load.views[0].strides for load in first.loads] == [(40, 1), (1, 40)]
    assert str(second).startswith("kernel @reduce_kernel(")


def random_view(choices, x):
    """A change that has the same spelling for an array and for a tensor."""
    axes = choices.sample(range(x.ndim), x.ndim)
    sizes = [n for n in range(1, x.size + 1) if x.size % n == 0] or [0]
    first = choices.choice(sizes)
    shape = choices.choice(
        [(first, x.size // (first or 1)), (x.size,), x.shape[::-1], (1, first, x.size // (first or 1))]
    )

    def entry(extent):
        start, stop = (choices.choice([None, None, choices.randint(-extent - 1, extent + 1)]) for _ in range(2))
        whole = choices.random() < 0.85 or not extent
        return slice(start, stop, choices.choice([1, 1, 2, 3, -1, -2])) if whole else choices.randrange(-extent, extent)

    key = [entry(extent) for extent in x.shape[: choices.randint(0, x.ndim)]]
    key.insert(choices.randint(0, len(key)), choices.choice([None, ...]) if len(key) == x.ndim else None)
    widths = [(choices.randrange(3), choices.randrange(2)) for _ in x.shape]
    wider = (choices.randint(1, 2), *(choices.randint(1, 3) if extent == 1 else extent for extent in x.shape))
    changes = [lambda m, x: x.transpose(axes), lambda m, x: x.reshape(shape), lambda m, x: x[tuple(key)]] * 2
    changes += [lambda m, x: m.flip(x, axes[:1]), lambda m, x: m.broadcast_to(x, wider)]
    return choices.choice(changes + [lambda m, x: m.pad(x, widths)] * bool(x.ndim))


def read_through(views, data):
    """What the views say is loaded, with zero where a mask is false."""
    for view in views:
        index = np.indices(view.shape)
        position = view.offset + sum(i * stride for i, stride in zip(index, view.strides, strict=True))
        inside = np.all([(low <= i) & (i < high) for i, (low, high) in zip(index, view.mask or (), strict=False)], 0)
        data = np.where(inside, data.reshape(-1)[np.where(inside, position, 0)], 0)
    return data


def test_random_chains_of_views_agree_with_numpy(seed):
    choices = random.Random(seed)
    for _ in range(4):
        shape = choices.choices(range(1, 7), k=choices.randint(1, 3))
        source = expected = np.arange(1, np.prod(shape) + 1).reshape(shape)
        tensor = Tensor(source)
        for _ in range(choices.randint(1, 6)):
            change = random_view(choices, expected)
            expected, tensor = np.asarray(change(np, expected)), change(ops, tensor)
        kernels = (~tensor).schedule()
        for load in kernels[0].loads if len(kernels) == 1 else ():
            np.testing.assert_array_equal(read_through(load.views, source).reshape(-1), expected.reshape(-1))
        assert_identical(tensor.numpy(), expected)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (lambda: Tensor([[1, 2]]), np.int32([[1, 2]])),
        (lambda: Tensor([0.5]), np.float32([0.5])),
        (lambda: Tensor(np.ones(2)), np.ones(2)),
        (lambda: Tensor([0.1], "f64"), np.float64([0.1])),
        (lambda: Tensor.arange(5, -3, -3), np.int32([5, 2, -1])),
        (lambda: Tensor.arange(0, 1, 0.3), np.arange(0, 1, 0.3).astype(np.float32)),
        (lambda: Tensor.arange(0), np.int32([])),
        (lambda: Tensor.zeros((2, 3)), np.zeros((2, 3), np.float32)),
        (lambda: Tensor.ones(3, bool), np.ones(3, bool)),
        (lambda: Tensor.full((2, 2), 7), np.full((2, 2), 7, np.int32)),
        (lambda: ops.floor(Tensor(np.int64([2**53 + 1]))), np.int64([2**53 + 1])),
        (lambda: Tensor(np.int64([2**40 + 1])) / 1, np.float64([2**40 + 1])),
        (lambda: np.sum(Tensor.ones(3)) * np.max(Tensor([1.0, 2.0]).clip(None, 1.5)), np.float32(4.5)),
        (lambda: ops.pad(Tensor([1]), 1, 2.0), np.int32([2, 1, 2])),
        (lambda: Tensor.arange(3) / 2, np.float32([0, 0.5, 1])),
        (lambda: Tensor.arange(3) * 0.5, np.float32([0, 0.5, 1])),
        (lambda: (Tensor.arange(3) > 0) + 1, np.int32([1, 2, 2])),
        (lambda: np.int64([5]) - Tensor.arange(2), np.int64([5, 4])),
        (lambda: Tensor([1], ml_dtypes.bfloat16) + Tensor([2], np.float16), np.float32([3])),
        (lambda: 2 ** Tensor.arange(3) % -3 // 2, np.int32([-1, -1, -1])),
        (lambda: Tensor.arange(5)[[4, -2]], np.int32([4, 3])),
        (lambda: ops.where(Tensor([2, 0]), 1.5, 0), np.float32([1.5, 0])),
    ],
)
def test_creation_and_dtypes(tensor, expected):
    assert (tensor().shape, tensor().dtype) == (expected.shape, expected.dtype)
    assert_identical(tensor().numpy(), expected)


def test_protocols():
    tensor = Tensor.arange(6).reshape(2, 3) * 1
    expected = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert_identical([np.asarray(tensor), np.from_dlpack(tensor), np.stack(list(tensor))], [expected] * 3)
    assert (len(tensor), int(tensor.sum()), float(tensor.mean()), bool((tensor >= 0).all())) == (2, 15, 2.5, True)
    assert repr(tensor[0]) == "<Tensor s32[3], not yet computed>"
    assert repr(Tensor([1, 2])) == "Tensor([1, 2], s32)"


def test_a_tensor_never_changes():
    source = np.ones(3)
    tensor = Tensor(source)
    doubled = tensor * 2
    source[:] = tensor.numpy()[:] = np.asarray(tensor)[:] = np.from_dlpack(tensor)[:] = 9
    assert_identical([tensor.numpy(), doubled.numpy()], [np.ones(3), np.full(3, 2.0)])


def test_graphs_that_differ_only_in_data_share_a_program(monkeypatch):
    (Tensor(normal(9)) * 3).numpy()
    monkeypatch.delattr(Assembly, "executable")
    assert_identical((Tensor(normal(9, seed=1)) * 3).numpy(), normal(9, seed=1) * 3)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda x: x + x.T, r"ops.add cannot take f32\[2, 3\] and f32\[3, 2\]"),
        (lambda x: x @ x, "equal contracting dimensions"),
        (lambda x: x.reshape(4, -1), "do not fill the shape"),
        (lambda x: x.sum(2), "no axis 2"),
        (lambda x: x[2], "the index 2 is outside an axis of size 2"),
        (lambda x: x[0, 0, 0], "at most 2 positions"),
        (lambda x: x[::0], "a step cannot be 0"),
        (lambda x: x[x > 0], "indices must be integers"),
        (lambda x: x[0.5], "expected an integer"),
        (lambda x: x[:0].max(), "no element to choose"),
        (lambda x: x.reshape("n"), "no symbolic sizes"),
        (lambda x: bool(x), "only a tensor of one element"),
        (lambda x: Tensor([[1], [2, 3]]), "not a tensor"),
        (lambda x: Tensor([2**40]), "not a tensor"),
        (lambda x: Tensor([300], np.uint8), "not a tensor"),
        (lambda x: Tensor.arange(2**31 - 2, 2**31 + 2), "not a tensor"),
        (lambda x: x + 10**400, "too large for any dtype"),
        (lambda x: x.pad(-1), "cannot be negative"),
        (lambda x: tg.jit(lambda y: iter([y]))(x), "not list_iterator"),
        (lambda x: x.astype("float33"), "not a dtype"),
        (lambda x: tg.jit(lambda y: y.numpy())(x), "not known while jit traces"),
    ],
)
def test_errors_come_at_the_line_that_is_wrong(misuse, cause):
    with pytest.raises(tg.Error, match=cause) as caught:
        misuse(Tensor(normal(2, 3)))
    assert caught.value.location.file == __file__


def test_jit_traces_once_for_each_signature():
    traces = []

    @tg.jit
    def scaled_sum(x, axis, *, scale=1):
        traces.append((x.shape, axis, scale))
        return x.sum(axis) * scale

    for x, axis, scale in [(normal(2, 3, seed=seed), 0, 1) for seed in range(3)] + [
        (normal(2, 3), 1, 2),
        (normal(4), 0, 1),
    ]:
        assert_close(scaled_sum(Tensor(x), axis, scale=scale).numpy(), x.sum(axis) * scale)
    scaled_sum(normal(4), 0, scale=1)
    assert traces == [((2, 3), 0, 1), ((2, 3), 1, 2), ((4,), 0, 1)]


def test_jit_with_structures_closures_and_nesting():
    Pair, bias = namedtuple("Pair", "left right"), Tensor(normal(3)) * 2

    @tg.jit
    def layer(weights, x):
        return x @ weights["w"] + bias

    @tg.jit
    def network(weights, pair):
        shifted = tg.jit(lambda y: y + pair.right)(bias)
        return {"out": [layer(weights, pair.left), shifted], "note": "kept"}

    w, left, right = normal(3, 3), normal(2, 3), normal(3, seed=1)
    result = network({"w": w}, Pair(Tensor(left), right))
    assert result["note"] == "kept"
    assert_close([x.numpy() for x in result["out"]], [left @ w + 2 * normal(3), 2 * normal(3) + right])


def test_jit_keeps_the_order_of_keywords_and_tells_keys_apart():
    join = tg.jit(lambda **parts: ops.concatenate(list(parts.values())))
    assert join(b=np.int32([1]), a=np.int32([2])).numpy().tolist() == [1, 2]
    scale = tg.jit(lambda table, x: x * next(iter(table)))
    assert [scale({key: 0}, np.int32([1])).dtype for key in (1, 1.0)] == [np.int32, np.float32]
