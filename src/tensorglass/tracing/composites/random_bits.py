"""Counter-based random bits, Threefry and Philox, laid out as XLA's CPU back end lays them out.

The algorithms are those of Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
"""

import math
from collections.abc import Sequence

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.types import TensorType, TupleType, Type
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.primitives.context import OpContext
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.tracer import Traced, stack

_U32 = dtypes.unsigned(32)
_U64 = dtypes.unsigned(64)


def _halves(word: Traced) -> list[Traced]:
    return [word.to(_U32), (word >> 32).to(_U32)]


def _joined(low: Traced, high: Traced) -> Traced:
    return low.to(_U64) | (high.to(_U64) << 32)


def _threefry(key: Traced, counter: Traced) -> list[Traced]:
    """Threefry-2x32 with 20 rounds: two words of 32 bits for each counter."""
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    low, high = _halves(counter)
    a, b = low + keys[0], high + keys[1]
    for injection in range(1, 6):
        rotations = (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24)
        for distance in rotations:
            a = a + b
            b = a ^ ((b << distance) | (b >> (32 - distance)))
        a = a + keys[injection % 3]
        b = b + keys[(injection + 1) % 3] + injection
    return [a, b]


def _philox(key: Traced, low: Traced, high: Traced) -> list[Traced]:
    """Philox-4x32 with 10 rounds: four words of 32 bits for each counter, which has two words of 64."""
    first_key, second_key = _halves(key)
    a, b, c, d = _halves(low) + _halves(high)
    for _ in range(10):
        low_a, high_a = _halves(a.to(_U64) * 0xD2511F53)
        low_c, high_c = _halves(c.to(_U64) * 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ first_key, low_c, high_a ^ d ^ second_key, low_a
        first_key += 0x9E3779B9
        second_key += 0xBB67AE85
    return [a, b, c, d]


def _interleaved(parts: Sequence[Traced], axis: int, shape: tuple[int, ...]) -> Traced:
    """Let the parts take turns along an axis, and cut the result to the shape that is wanted."""
    extent = parts[0].shape[axis] * len(parts)
    whole = stack(parts, axis + 1).reshape([*shape[:axis], extent, *shape[axis + 1 :]])
    return whole.primitive("slice", slice=tuple((0, size, 1) for size in shape))


def _with_threefry(state: Sequence[Traced], shape: tuple[int, ...], is_wide: bool) -> tuple[list[Traced], Traced]:
    key, counter, *unused = state
    shape = shape or (1,)
    # One counter gives 64 bits, so for narrower results one axis is halved: the first even one, or the longest.
    even_axes = [axis for axis, size in enumerate(shape) if size % 2 == 0]
    halved_axis = even_axes[0] if even_axes else shape.index(max(shape))
    counters_shape = list(shape)
    if not is_wide:
        counters_shape[halved_axis] = (shape[halved_axis] + 1) // 2
    count = math.prod(counters_shape)
    steps = key.tracer.iota([count], dtype=_U64).reshape(counters_shape)
    words = _threefry(key, steps + counter)
    bits = _joined(*words) if is_wide else _interleaved(words, halved_axis, shape)
    return [key, counter + count, *unused], bits


def _with_philox(state: Sequence[Traced], shape: tuple[int, ...], is_wide: bool) -> tuple[list[Traced], Traced]:
    key, low = state[:2]
    high = state[2] if len(state) == 3 else key  # a state of two words has the key as its counter's upper half
    size = math.prod(shape)
    results_per_counter = 2 if is_wide else 4
    count = sizes.ceiling_divide(size, results_per_counter)

    def advanced(steps: Traced) -> tuple[Traced, Traced]:
        total = steps + low
        carry = (total < low).to(_U64)
        return total, carry + high

    words = _philox(key, *advanced(key.tracer.iota([count], dtype=_U64)))
    parts = [_joined(*words[:2]), _joined(*words[2:])] if is_wide else words
    new_state = [key, *advanced(key.like(count))]
    return new_state[: len(state)], _interleaved(parts, 0, (size,))


def _bits_type(ctx: OpContext) -> Type:
    match ctx.declared:
        case TupleType((_, TensorType() as bits)):
            return TupleType((ctx.tensors[0], bits))
    return ctx.result  # the form that XLA's own expander leaves, without a new state


@composite(
    "rng-bit-generator",
    "A new state, and random bits. The default algorithm is Philox.",
    arity=1,
    kinds=Kind.INTEGER | Kind.FLOAT,
    attributes={"algorithm": Attribute(Form.WORD, choices=("rng_default", "rng_three_fry", "rng_philox"))},
    infer=_bits_type,
    decomposes_early=True,
)
def _random_bits(ctx: OpContext, state: Traced) -> Traced | list[Traced]:
    returns_state = bool(ctx.declared.parts)
    wanted = ctx.declared.parts[-1] if returns_state else ctx.result
    assert isinstance(wanted, TensorType)
    ctx.need(state.dtype is _U64 and state.shape in ((2,), (3,)), "a state of u64[2] or u64[3] to be run")
    ctx.need(wanted.dtype.kind in ctx.op.kinds and wanted.dtype.bits != 6, f"another dtype than {wanted.dtype}")
    ctx.need(isinstance(wanted.size, int), "sizes that are not symbolic")

    words = [state.slice(0, number, number + 1).reshape(()) for number in range(sizes.estimate(state.size))]
    generate = _with_threefry if ctx["algorithm"] == "rng_three_fry" else _with_philox
    new_words, bits = generate(words, tuple(map(sizes.estimate, wanted.shape)), is_wide=wanted.dtype.bits == 64)
    unsigned = bits.reshape(wanted.shape).to(dtypes.unsigned(wanted.dtype.bits))
    result = unsigned.primitive("bitcast-convert", type=wanted)
    return [stack(new_words, 0), result] if returns_state else result
