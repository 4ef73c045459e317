"""ATen ops against eager PyTorch, a family in each graph."""

import math

import pytest
import torch
from torch.nn import functional
from torch_support import assert_exports, assert_same, compiled, with_gradients

import tensorglass as tg


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def assert_trains(function, *shapes):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert_same(with_gradients(compiled(function), *inputs), with_gradients(function, *inputs))


def test_elementwise_ops_at_their_edges():
    def function(x):
        names = "sign", "signbit", "trunc", "round", "isinf", "log2", "atan", "erfc", "erfinv", "lgamma", "digamma"
        y = x.flip(0)
        pairs = x.fmax(y), x.remainder(1.5), x.div(2, rounding_mode="floor"), x.clamp(-1, math.inf), x.bool(), x**0.3
        return *(getattr(x, name)() for name in names), *pairs, functional.gelu(x[:8], approximate="tanh")

    assert_exports(function, torch.tensor([0, -0.0, 0.3, -0.999, 1, -2.5, 3, 8, math.inf, -math.inf, math.nan]))


def test_type_promotion():
    def function(integers, small, half, flags, scalar):
        mixed = integers / 2, integers * 0.5, integers + small, small - 7, half * scalar, half + integers, flags + flags
        rounded = integers // -2, integers % -3, integers >> 1, integers > 0.5, half == 0.1, half * 1e-3
        return *mixed, *rounded, flags.sum(), small.cumsum(0), torch.where(flags, small, 0.5), torch.cat([small, half])

    integers, half = torch.tensor([-7, 0, 5], dtype=torch.int32), torch.tensor([0.1, 3, 60000]).half()
    assert_exports(function, integers, integers.byte(), half, integers > 0, torch.tensor(0.3).double())


def test_half_precision_rounds_once():
    def function(x):
        return x.sum(), x.mean(), x @ x, x.softmax(0), functional.layer_norm(x, x.shape)

    assert_exports(function, torch.rand(2000).bfloat16() + 1)


def test_movement_and_creation():
    def function(x):
        y = x.clone()
        y[:, 1::2] = 0.5
        y[-1] += 1
        y.diagonal(1).neg_()
        pads = functional.pad(x, (-1, 2), value=3.0), functional.pad(x, (2, 1), "reflect")
        made = torch.arange(5, -2, -3), torch.arange(0, 1, 0.3), torch.eye(2), torch.tensor([1, 2]) * 2
        return y, *pads, *made, x.unfold(1, 2, 2), x.repeat(2, 1, 2), x.roll(1, 1), x.view(torch.int16), x.tril()

    assert_exports(function, torch.randn(3, 5))


def test_ranges():
    def function(start, end):
        bounds = (2.5,), (0, 2.5), (0.5, 3), (-1.5, 2.5, 1.5), (5.5, 0, -2)
        counted = [torch.arange(*x, dtype=dtype) for x in bounds for dtype in (torch.int64, torch.int32, None)]
        ends = (-1.7, 7.9, 6), (0.9, 10, 8), (2.7, 5, 1), (0, 1, 0), (0, 2**40 + 3, 7), (start, end, 7)
        spaced = [torch.linspace(*x, dtype=dtype) for x in ends for dtype in (torch.int64, None)]
        return *counted, *spaced, torch.linspace(1j, 2, 3), torch.logspace(0.5, 2.5, 5, dtype=torch.int32)

    assert_exports(function, torch.tensor(0.9), torch.tensor(10.7))


def _unpool(x, at):
    return functional.max_unpool1d(x, at, 2)


ROWS = torch.arange(6.0).view(2, 3)
RANGE_CHECKS = {  # a function of one tensor, values at the edge of what it takes, and values beyond that
    "the input of binary": (lambda x: functional.binary_cross_entropy(x, x * 0 + 1), [0.0, 1], [0.5, 1.5]),
    "the target of binary": (lambda y: functional.binary_cross_entropy(y * 0 + 0.5, y), [0.0, 1], [0.5, 2]),
    "multilabel": (lambda y: functional.multilabel_margin_loss(ROWS[0], y), [2, -1, 0], [0, -1, -2]),
    "max_unpool": (lambda at: _unpool(ROWS, at), [[0, 1, 5], [0, 4, 5]], [[0, 1, 6], [3, 4, 5]]),
    "negative": (lambda at: ROWS.index_add(0, at, ROWS).index_fill(1, at - 1, 9), [0, 1], [0, -1]),
    "it is negative": (lambda at: ROWS.index_copy(0, at, ROWS), [1, 0], [0, -1]),
    "quantile": (lambda q: ROWS.nanquantile(q), [0.0, 1], [-0.1, 1]),
    "embedding_bag": (lambda at: functional.embedding_bag(torch.tensor([0, 1]), ROWS, at), [0, 2], [1, 2]),
    "histc": (lambda x: x.histc(3), [1.0, 1], [1, math.inf]),
    "sorter": (lambda at: torch.searchsorted(ROWS[0], ROWS[1], sorter=at), [0, 1, 2], [0, 1, 3]),
    "masked_fill": (lambda x: ROWS.char().masked_fill(ROWS > 2, x), -128, 128),
}


@pytest.mark.parametrize("complaint", RANGE_CHECKS)
def test_values_that_eager_mode_refuses(complaint):
    function, good, bad = RANGE_CHECKS[complaint]
    good, bad, ours = torch.tensor(good), torch.tensor(bad), compiled(function)
    assert_same(ours(good), function(good))
    with pytest.raises((RuntimeError, IndexError)):
        function(bad)
    with pytest.raises(tg.Error, match=complaint):
        ours(bad)


def test_labels_after_the_first_negative_one_do_not_count():
    labels = torch.tensor([[2, -1, 0, 1], [3, 0, 1, -1]])

    def function(x):
        return functional.multilabel_margin_loss(x, labels, reduction="none"), torch.nn.MultiLabelMarginLoss()(
            x, labels
        )

    assert_trains(function, (2, 4))
    assert_exports(function, torch.randn(2, 4))


def test_range_checks_stay_in_training_and_in_exported_programs():
    def function(x):
        return functional.binary_cross_entropy(x, torch.ones(1))

    with pytest.raises(tg.Error, match="between 0 and 1"):
        compiled(function)(torch.tensor([1.5], requires_grad=True))
    with pytest.raises(tg.Error, match="between 0 and 1"):
        assert_exports(function, torch.tensor([1.5]))


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: torch.bernoulli(x), "between 0 and 1"),
        (lambda x: torch.normal(x, -x), "at least 0"),
        (lambda x: x.long() ** -1, "negative power"),
        (lambda x: torch.full_like(x, 300, dtype=torch.int8), "without overflow"),
        (lambda x: x.half().masked_fill(x > 0, -1e9), "without overflow"),
    ],
)
def test_arguments_that_eager_mode_refuses(function, complaint):
    x = torch.tensor([0.5, 1.5])
    with pytest.raises(RuntimeError):
        function(x)
    with pytest.raises(Exception, match=complaint):
        compiled(function)(x)


def test_indexing():
    def function(x, at):
        places, mask = at.abs().expand(2, 3, 2), x > 0
        read = x[:, at], x[at, :, at], x.gather(2, places), x.take(at), x[mask[..., 0]], x.masked_scatter(mask, -x)
        written = (
            x.index_put((at, at), x[0, 0], accumulate=True),
            x.index_put((mask,), x.sum()),
            x.scatter(2, places, 2),
        )
        folded = [x.scatter_reduce(2, places, x, how, include_self=False) for how in ("mean", "amax", "prod")]
        return *read, *written, *folded, torch.bucketize(x, at.float().flip(0)), x[0, 0, :2].repeat_interleave(at + 2)

    assert_exports(function, torch.randn(2, 3, 4), torch.tensor([1, -1]))


def test_reductions():
    def function(x):
        ordered = *x.sort(stable=True, descending=True), x.topk(2, 0)[0], x.median(1)[0], x.nanmedian(), *x.cummax(1)
        unique = x[0].unique(return_inverse=True, return_counts=True)
        return *ordered, *unique, *x.max(1), x.argmin(), x.var(0), x.prod(1), x.logsumexp(1), x[0, 0].sum(0), x.any(0)

    assert_exports(function, torch.tensor([[1, 3, 3, -2], [0, math.nan, 5, 4], [2, 7, -1, 0.5]]))


def test_products_and_spectra():
    def function(x):
        products = torch.addmm(x[:, :3] * math.nan, x, x.T, beta=0, alpha=2), torch.cdist(x, x, 1), torch.pdist(x)
        return *products, torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * 1j), torch.fft.ifft(x).abs()

    assert_exports(function, torch.randn(3, 4))


def test_convolutions_and_their_gradients():
    def function(x, weights, bias):
        return (
            functional.conv2d(x, weights, bias, stride=(2, 3), padding=(1, 0), dilation=(1, 2), groups=2),
            functional.conv_transpose2d(x, weights, bias, stride=2, padding=1, output_padding=(0, 1), groups=2),
        )

    assert_trains(function, (2, 4, 6, 7), (4, 2, 3, 2), (4,))


def test_pooling_and_its_gradients():
    def function(x):
        return (
            functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            functional.adaptive_avg_pool2d(x, (4, 3)),
            functional.adaptive_max_pool2d(x, (4, 3)),
            functional.pad(x, (1, 2, 0, 1), "replicate"),
        )

    assert_trains(function, (2, 6, 7))


def test_normalisation_embeddings_and_their_gradients():
    def function(x, scale):
        indices, offsets = torch.tensor([1, 3, 1, 0, 2]), torch.tensor([0, 3, 3])
        bags = [functional.embedding_bag(indices, x[0], offsets, mode=mode, padding_idx=0) for mode in ("mean", "max")]
        normalised = functional.layer_norm(x, [4], scale), functional.group_norm(x, 2, scale, scale)
        return *bags, *normalised, functional.embedding(indices, x[1], padding_idx=3)

    assert_trains(function, (2, 4, 4), (4,))


def test_attention_and_its_gradients():
    mask = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]]).bool()

    def function(*inputs):
        ways = {"attn_mask": mask, "scale": 0.3}, {"is_causal": True}
        return [functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **way) for way in ways]

    assert_trains(function, (2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8))


@torch.no_grad()
def test_the_fused_layers_of_inference():
    ways = {"norm_first": True, "activation": "gelu"}, {}
    first, second = (torch.nn.TransformerEncoderLayer(8, 2, 6, batch_first=True, **way).eval() for way in ways)
    padding = torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()

    def function(x):
        x = second(first(x, src_key_padding_mask=padding), torch.ones(3, 3).triu(1).bool())
        return first.self_attn(x, x, x, key_padding_mask=padding)

    x = torch.randn(2, 3, 8)
    assert_same(compiled(function)(x), function(x))
