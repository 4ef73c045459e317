"""Mixtures of experts (MoE), in which each token goes through the few feed-forward networks that a router chose."""

from collections.abc import Callable
from functools import partial

from tensorglass.importers.onnx.contrib.attention_core import need_rank
from tensorglass.importers.onnx.contrib.blocks import check_packing, dequantise_rows
from tensorglass.importers.onnx.contrib.definition import contrib, plus_bias
from tensorglass.importers.onnx.contrib.fused import fast_gelu
from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, linalg, ordering, reductions
from tensorglass.tracing.library.control_flow import repeat
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced

Activation = Callable[[Traced], Traced]
Layer = Callable[[Traced, Traced], Traced]
"""From the number of an expert and the features of one token, to the result of one of that expert's two layers."""

_PLAIN_EXPERTS = {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0}
_ACTIVATIONS: dict[str, Activation] = {
    "identity": lambda x: x,
    "relu": lambda x: x.maximum(0),
    "gelu": lambda x: fast_gelu(x, None),
    "silu": lambda x: x * x.apply("logistic"),
}


def _swiglu(x: Traced, alpha: float, beta: float, limit: float | None) -> Traced:
    """SwiGLU on a vector in which gates and linear terms alternate."""
    pairs = x.reshape([x.size // 2, 2])
    gate, linear = (indexing.at(pairs, 1, index) for index in range(2))
    if limit is not None:
        gate = gate.minimum(limit)
        linear = linear.minimum(limit).maximum(-limit)
    return gate * (gate * alpha).apply("logistic") * (linear + beta)


def _activation(name: str, swiglu_fusion: int, alpha: float, beta: float, limit: float | None) -> Activation:
    if name == "swiglu":
        if swiglu_fusion != 1:
            raise Error(f"the attribute swiglu_fusion is supported only as 1, not {swiglu_fusion}")
        return partial(_swiglu, alpha=alpha, beta=beta, limit=limit)
    if name not in _ACTIVATIONS:
        raise Error(f"the activation {name} is not supported")
    return _ACTIVATIONS[name]


def _of_expert(values: Traced, expert: Traced, experts: Size) -> Traced:
    values = need_shape(values, [experts, *values.shape[1:]], "each parameter of the experts")
    return indexing.dynamic_index(values, expert)


def _mixture(
    x: Traced, logits: Traced, k: int, normalises: bool, first: Layer, activation: Activation, second: Layer
) -> Traced:
    """The weighted sum of the `k` likeliest experts' results for each token.

    It is a loop over the choices, so that only the weights of one expert are ever unpacked at a time.
    """
    tracer = x.tracer
    features = x.shape[x.axis(-1)]
    tokens = sizes.product(x.shape[:-1])
    logits = need_shape(logits, [tokens, logits.shape[1]], "router_probs")
    if k < 1:
        raise Error("k must be positive")
    top_logits, choices = ordering.top_k(logits, k, 1)
    if normalises:
        shares = reductions.softmax(top_logits, [1])
    else:
        shares = indexing.take_along_clamped(reductions.softmax(logits, [1]), choices, 1)

    # The rows and the choices are carried unchanged, so that the loop does not compute them again.
    def run_choice(number: Traced, rows: Traced, choices: Traced, results: Traced) -> list[Traced]:
        expert = indexing.dynamic_index(choices, number)
        result = second(expert, activation(first(expert, indexing.dynamic_index(rows, number / k))))
        result = need_shape(result, [features], "the result of an expert")
        return [rows, choices, indexing.dynamic_update(results, result, number)]

    results = tracer.full([tokens * k, features], 0, x.dtype)
    if not tracer.assume.equal(tokens, 0):
        state = [x.reshape([tokens, features]), choices.reshape([tokens * k]), results]
        _, _, results = repeat(tracer, tokens * k, state, run_choice)
    return (results.reshape([tokens, k, features]) * shares.unsqueeze(2)).sum([1]).reshape(x.shape)


@contrib("MoE", only=_PLAIN_EXPERTS, refused_inputs=["fc3_experts_weights", "fc3_experts_bias"])
def _experts(
    x: Traced,
    router_probs: Traced,
    fc1_weights: Traced,
    fc1_bias: Traced | None,
    fc2_weights: Traced,
    fc2_bias: Traced | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_limit: float | None = None,
) -> Traced:
    need_rank(router_probs, 2, "router_probs")
    of_expert = partial(_of_expert, experts=router_probs.shape[1])

    def layer(weights: Traced, bias: Traced | None, expert: Traced, row: Traced) -> Traced:
        need_rank(weights, 3, "the experts' weights")
        product = linalg.matmul(of_expert(weights, expert), row)
        return plus_bias(product, None if bias is None else of_expert(bias, expert))

    activation = _activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    first, second = partial(layer, fc1_weights, fc1_bias), partial(layer, fc2_weights, fc2_bias)
    return _mixture(x, router_probs, k, bool(normalize_routing_weights), first, activation, second)


@contrib("QMoE", only=_PLAIN_EXPERTS | {"quant_type": "int"}, refused_inputs=["fc3_zero_points", "router_weights"])
def _quantised_experts(
    x: Traced,
    router_probs: Traced,
    fc1_weights: Traced,
    fc1_scales: Traced,
    fc1_bias: Traced | None,
    fc2_weights: Traced,
    fc2_scales: Traced,
    fc2_bias: Traced | None,
    fc3_weights: Traced | None,
    fc3_scales: Traced | None,
    fc3_bias: Traced | None,
    fc1_zero_points: Traced | None,
    fc2_zero_points: Traced | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_limit: float | None = None,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
) -> Traced:
    """On a CPU, ONNX Runtime normalises the shares of the chosen experts whatever `normalize_routing_weights` says."""
    if any(each is not None for each in (fc3_weights, fc3_scales, fc3_bias)):
        raise Error("the input fc3_experts_weights is not supported")
    if weights_prepacked not in (-1, 0):
        raise Error("the attribute weights_prepacked is supported only as -1 or 0")
    if not block_size and (fc1_zero_points is not None or fc2_zero_points is not None):
        raise Error("zero points are supported only with a block_size")
    check_packing(expert_weight_bits, block_size or None)
    need_rank(router_probs, 2, "router_probs")
    of_expert = partial(_of_expert, experts=router_probs.shape[1])

    def layer(
        weights: Traced, scales: Traced, zeros: Traced | None, bias: Traced | None, expert: Traced, row: Traced
    ) -> Traced:
        need_rank(weights, 3, "the experts' weights")
        depth = x.tracer.assume.exact(row.size)
        own_zeros, own_bias = (None if each is None else of_expert(each, expert) for each in (zeros, bias))
        packed = of_expert(weights, expert), of_expert(scales, expert), own_zeros
        matrix = dequantise_rows(*packed, weights.shape[1], depth, expert_weight_bits, block_size or depth)
        return plus_bias(linalg.matmul(matrix, row), own_bias)

    activation = _activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    first = partial(layer, fc1_weights, fc1_scales, fc1_zero_points, fc1_bias)
    second = partial(layer, fc2_weights, fc2_scales, fc2_zero_points, fc2_bias)
    return _mixture(x, router_probs, k, True, first, activation, second)
