"""Counter-based random bits, Threefry and Philox, laid out as XLA's CPU back end lays them out.

The algorithms are those of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
"""

from collections.abc import Sequence

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Shape
from tensorglass.ir.types import TensorType, TupleType, Type
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.context import OpContext
from tensorglass.tracing import graph
from tensorglass.tracing.composites.definition import compound
from tensorglass.tracing.surface import compare, convert, each

_U32, _U64 = dtypes.unsigned(32), dtypes.unsigned(64)


def _halves(word: Node) -> list[Node]:
    return [convert(word, _U32), convert(each("shift-right-logical", word, 32), _U32)]


def _joined(low: Node, high: Node) -> Node:
    return each("or", convert(low, _U64), each("shift-left", convert(high, _U64), 32))


def _threefry(key: Node, counter: Node) -> list[Node]:
    keys = _halves(key)
    keys.append(each("xor", each("xor", *keys), 0x1BD11BDA))
    a, b = (each("add", *pair) for pair in zip(_halves(counter), keys, strict=False))
    for injection in range(1, 6):
        for distance in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            a = each("add", a, b)
            b = each(
                "xor", a, each("or", each("shift-left", b, distance), each("shift-right-logical", b, 32 - distance))
            )
        a, b = each("add", a, keys[injection % 3]), each("add", each("add", b, keys[(injection + 1) % 3]), injection)
    return [a, b]


def _philox(key: Node, low: Node, high: Node) -> list[Node]:
    (first_key, second_key), (a, b, c, d) = _halves(key), _halves(low) + _halves(high)
    for _ in range(10):
        (low_a, high_a), (low_c, high_c) = (
            _halves(each("multiply", convert(word, _U64), factor))
            for word, factor in ((a, 0xD2511F53), (c, 0xCD9E8D57))
        )
        a, b, c, d = (
            each("xor", each("xor", high_c, b), first_key),
            low_c,
            each("xor", each("xor", high_a, d), second_key),
            low_a,
        )
        first_key, second_key = each("add", first_key, 0x9E3779B9), each("add", second_key, 0xBB67AE85)
    return [a, b, c, d]


def _counting(shape: Shape) -> Node:
    return graph.reshape(graph.apply("iota", type=TensorType(_U64, (sizes.product(shape),)), iota_dimension=0), shape)


def _interleaved(parts: Sequence[Node], axis: int, shape: Shape) -> Node:
    """The parts take turns along an axis, which is then cut to the size that is wanted."""
    before, extent, after = shape[:axis], parts[0].shape[axis], shape[axis + 1 :]
    columns = [graph.reshape(part, (*before, extent, 1, *after)) for part in parts]
    whole = graph.reshape(
        graph.apply("concatenate", *columns, dimensions=(axis + 1,)), (*before, extent * len(parts), *after)
    )
    return graph.apply("slice", whole, slice=tuple((0, size, 1) for size in shape))


def _with_threefry(state: Sequence[Node], shape: tuple[int, ...], is_wide: bool) -> tuple[list[Node], Node]:
    key, counter = state[:2]
    # One counter gives 64 bits, so for narrower results one axis is halved: the first even one, or the longest.
    shape = shape or (1,)
    axis = next((axis for axis, size in enumerate(shape) if size % 2 == 0), shape.index(max(shape)))
    counted = shape if is_wide else (*shape[:axis], (shape[axis] + 1) // 2, *shape[axis + 1 :])
    words = _threefry(key, each("add", _counting(counted), counter))
    following = each("add", counter, sizes.estimate(sizes.product(counted)))
    return [key, following, *state[2:]], _joined(*words) if is_wide else _interleaved(words, axis, shape)


def _with_philox(state: Sequence[Node], shape: tuple[int, ...], is_wide: bool) -> tuple[list[Node], Node]:
    # A state of two words has a counter of one, whose upper half is the key.
    key, low, high = state[0], state[1], state[2 if len(state) == 3 else 0]
    size = sizes.estimate(sizes.product(shape))
    count = -(-size // (2 if is_wide else 4))

    def advanced(steps: Node) -> tuple[Node, Node]:
        total = each("add", steps, low)
        return total, each("add", convert(compare(total, "LT", low), _U64), high)

    words = _philox(key, *advanced(_counting((count,))))
    parts = [_joined(*words[:2]), _joined(*words[2:])] if is_wide else words
    return [key, *advanced(graph.constant(count, _U64))][: len(state)], _interleaved(parts, 0, (size,))


def _bits_type(ctx: OpContext) -> Type:
    match ctx.declared:
        case TupleType((_, TensorType() as bits)):
            return TupleType((ctx.tensors[0], bits))
    return ctx.result  # the form that XLA's own expander leaves, without a new state


@compound(
    "rng-bit-generator",
    "A new state, and random bits. The default algorithm is Philox.",
    arity=1,
    kinds=Kind.INTEGER | Kind.FLOAT,
    attributes={"algorithm": Attribute(Form.WORD, choices=("rng_default", "rng_three_fry", "rng_philox"))},
    infer=_bits_type,
)
def _random_bits(ctx: OpContext, state: Node) -> Node:
    wanted = ctx.declared.parts[-1] if ctx.declared.parts else ctx.result
    assert isinstance(wanted, TensorType)
    ctx.need(state.dtype is _U64 and state.shape in ((2,), (3,)), "a state of u64[2] or u64[3] to be run")
    ctx.need(wanted.dtype.kind in ctx.op.kinds and wanted.dtype.bits != 6, f"another dtype than {wanted.dtype}")
    ctx.need(isinstance(wanted.size, int), "sizes that are not symbolic")
    words = [
        graph.reshape(graph.apply("slice", state, slice=((n, n + 1, 1),)), ())
        for n in range(sizes.estimate(state.shape[0]))
    ]
    generate = _with_threefry if ctx["algorithm"] == "rng_three_fry" else _with_philox
    words, bits = generate(words, tuple(map(sizes.estimate, wanted.shape)), wanted.dtype.bits == 64)
    bits = graph.apply(
        "bitcast-convert", convert(graph.reshape(bits, wanted.shape), dtypes.unsigned(wanted.dtype.bits)), type=wanted
    )
    new_state = graph.apply("concatenate", *(graph.reshape(word, [1]) for word in words), dimensions=(0,))
    return graph.pack([new_state, bits]) if ctx.declared.parts else bits
