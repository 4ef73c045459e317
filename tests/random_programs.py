"""Seeded random programs in which every order of a sum gives the same result, so that no tolerance is needed.

Integers wrap. Floats are small whole numbers, brought back into range after each step, or else
special values: NaN, the infinities and -0.
"""

import random

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.attributes import Reference
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, parameter
from tensorglass.ir.types import TensorType, TupleType
from tensorglass.primitives import OPS
from tensorglass.tracing import graph
from tensorglass.tracing.tracer import traced

SMALL = (1, 2, 3, 4, 5, 6)
MIXED = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32, 33, 48, 70, 130)
INTEGERS = ("s32",) * 5 + ("s8", "u16", "s64")
IN_XLA = ("s32", "s32", "s8", "u32", "s64", "f32", "f32", "f32", "f64", "c64")
"""It rounds the partial sums of narrower floats."""
ANY_DTYPE = (*IN_XLA, "f32", "f32", "f16", "bf16", "f8e5m2", "f8e4m3fn", "s4", "u4", "u8", "c128")
_MAY_GROW = {"add", "subtract", "multiply", "dot", "convolution", "reduce", "reduce-window", "scatter"}


def function_of(name, parameters, result):
    return Function(name, (), (), result).with_body(parameters, result)


class Generator:
    def __init__(self, seed, extents=MIXED, symbolic=False, most_elements=40_000, among=INTEGERS, portable=False):
        """A `portable` program does nothing whose result the specification leaves open."""
        self.random = random.Random(seed)
        self.extents = [*extents, *(sizes.Symbol(name).size for name in "nnnmm" if symbolic)]
        self.most_elements, self.portable = most_elements, portable
        self.dtype = dtypes.DTYPES[self.random.choice(among)]
        self.is_exact = self.dtype.kind in Kind.INTEGER
        self.functions, self.parameters, self.pool = {}, [], []
        self.module = Module("random", self.functions, "main")
        self.is_nested = False

    def program(self, steps):
        if sizes.leaves(self.extents[-1]):
            self.fresh(self.extents[-3:-1])
        self.pool.append(self.fresh(self.shape()))
        self.grow(steps)
        results = [
            self.pool[-1],
            *self.random.sample(self.pool, min(len(self.pool), self.random.randrange(4))),
        ]
        self.functions["main"] = function_of("main", self.parameters, graph.pack(results))
        return self.module.pruned()

    def grow(self, steps):
        makers = [self.binary] * 5 + [self.centre, self.reduce, self.dot, self.transpose, self.reshape] * 2
        makers += [self.select, self.slice, self.pad, self.reverse, self.broadcast, self.concatenate]
        makers += [self.convolution, self.window, self.pool_gradient, self.gather, self.scatter, self.update]
        makers += [self.dynamic_slice, self.sort, self.loop, self.branch, self.unary, self.cast, self.top]
        makers += [] if self.portable else [self.argmax]
        wanted = len(self.pool) + steps
        while len(self.pool) < wanted:
            x = self.random.choice(self.pool[-2:] * 3 + self.pool)
            try:
                made = self.random.choice(makers)(x)
            except (Error, IndexError):  # it does not suit this operand
                continue
            if self.size(made.shape) <= self.most_elements and len(made.shape) <= 5:
                self.pool.append(made)

    # Ingredients

    def size(self, shape):
        return sizes.substitute(sizes.product(shape), {sizes.Symbol(name): 20 for name in "nm"})

    def shape(self, rank=None):
        while True:
            shape = self.random.choices(self.extents, k=rank or self.random.randint(1, 4))
            if self.size(shape) <= self.most_elements:
                return tuple(shape)

    def fresh(self, shape):
        if self.size(shape) > self.most_elements:
            raise IndexError
        if self.is_nested:
            flat = graph.apply("iota", type=TensorType(dtypes.s32, (sizes.product(shape),)), iota_dimension=0)
            varied = (traced(flat) * traced(flat)).apply("remainder", 11)
            return varied.to(self.dtype).reshape(shape).node
        number = len(self.parameters)
        self.parameters.append(parameter(number, TensorType(self.dtype, tuple(shape)), f"p{number}"))
        return self.parameters[-1]

    def like(self, shape):
        return self.random.choice([x for x in self.pool if x.shape == tuple(shape)] + [None]) or self.fresh(shape)

    def scalar(self):
        return graph.constant(self.random.randrange(4), self.dtype)

    def initial(self, combiner):
        """XLA may use it any number of times, or never."""
        identity = OPS[self.functions[combiner.name].result.op].identity
        return graph.constant(identity(self.dtype), self.dtype) if self.portable else self.scalar()

    def fold(self, op, x, **attributes):
        combiner = self.combiner()
        if self.portable and self.functions[combiner.name].result.op == "maximum":  # XLA's reductions may lose NaN
            x = self.without_nan(x)
        return self.apply(op, x, self.initial(combiner), to_apply=combiner, **attributes)

    def bounded(self, x):
        if self.dtype.kind is Kind.COMPLEX and x.dtype is self.dtype:
            return graph.apply("complex", *(self.bounded(graph.apply(part, x)) for part in ("real", "imag")))
        return traced(x).maximum(-8).minimum(8).node if x.dtype.is_float else x

    def axis(self, x):
        return self.random.choice(range(len(x.shape)))

    def fixed(self, *extents):
        if not all(isinstance(extent, int) and extent for extent in extents):
            raise IndexError

    def define(self, parameters, result):
        name = f"f{len(self.functions)}"
        self.functions[name] = function_of(name, parameters, result)
        return Reference(name)

    def combiner(self, op=None, **attributes):
        a, b = (parameter(number, TensorType(self.dtype)) for number in range(2))
        ops = ["add", "add", *["maximum"] * (self.dtype.kind in Kind.ORDERED), *["xor"] * self.is_exact]
        op = op or self.random.choice(ops + ["subtract"] * (not self.portable))
        return self.define([a, b], graph.apply(op, a, b, **attributes))

    def apply(self, op, *operands, **attributes):
        made = graph.apply(op, *operands, module=self.module, **attributes)
        return self.bounded(made) if op in _MAY_GROW and isinstance(made.type, TensorType) else made

    def compare(self, direction):
        if self.dtype.kind is Kind.COMPLEX:
            raise IndexError
        return self.combiner("compare", direction=direction)

    def without_nan(self, x):
        """Where one goes in an order depends on its sign, which is left open, or on the algorithm."""
        return self.apply(
            "select", self.apply("compare", x, x, direction="EQ"), x, graph.broadcast(self.scalar(), x.shape)
        )

    # Ops

    def binary(self, x):
        ops = ["add", "subtract", "multiply"]
        ops += ["maximum", "divide", "remainder", *["xor"] * self.is_exact] * (self.dtype.kind in Kind.ORDERED)
        op = self.random.choice(ops)
        if op == "divide" and self.portable and not self.is_exact:  # XLA multiplies by the reciprocal, and loses -0
            raise IndexError
        made = self.apply(op, x, self.random.choice([self.like(x.shape), graph.broadcast(self.scalar(), x.shape)]))
        return self.bounded(self.apply("floor", made)) if op == "divide" and not self.is_exact else made

    def unary(self, x):
        op = self.random.choice(["negate", "abs", "sign", "not", "popcnt"])
        if op != "negate" and self.dtype.kind in Kind.COMPLEX | Kind.UNSIGNED:
            raise IndexError
        return self.apply(op, x)

    def cast(self, x):
        other = dtypes.DTYPES[self.random.choice(["s8", "u8", "s32", "s64", "f16", "f32", "pred"])]
        if self.dtype.kind is Kind.COMPLEX:
            raise IndexError
        return self.bounded(traced(x).to(other).to(self.dtype).node)

    def select(self, x):
        direction = "NE" if self.dtype.kind is Kind.COMPLEX else self.random.choice(["LT", "GE", "EQ"])
        condition = self.apply("compare", x, self.like(x.shape), direction=direction)
        return self.apply("select", condition, x, self.like(x.shape))

    def reduce(self, x, axes=None):
        axes = axes or tuple(sorted({self.axis(x), self.axis(x)}))
        return self.fold("reduce", x, dimensions=axes)

    def centre(self, x):
        axis = self.random.choice([len(x.shape) - 1, self.axis(x)])
        kept = [other for other in range(len(x.shape)) if other != axis]
        return self.apply("subtract", x, graph.broadcast(self.reduce(x, (axis,)), x.shape, kept))

    def argmax(self, x):
        a, i, b, j = parameters = [parameter(number, TensorType(self.dtype)) for number in range(4)]
        wins = graph.apply("compare", b, a, direction="GT")
        pair = graph.pack([graph.apply("select", wins, b, a), graph.apply("select", wins, j, i)])
        operands = x, self.like(x.shape), self.scalar(), self.scalar()
        both = self.apply("reduce", *operands, dimensions=(self.axis(x),), to_apply=self.define(parameters, pair))
        return self.random.choice([*graph.unpack(both), self.apply("add", *graph.unpack(both))])

    def dot(self, x):
        axes = self.random.sample(range(len(x.shape)), len(x.shape))
        count = self.random.choice([0, 1, 1, 1, 2])
        contracting, batch = axes[:count], axes[count:][: self.random.randrange(2)]
        extents = [x.shape[axis] for axis in contracting + batch] + [self.random.choice(self.extents)]
        order = self.random.sample(range(len(extents)), len(extents))
        other = self.like([extents[number] for number in order])
        places = [order.index(number) for number in range(len(extents) - 1)]
        sides = [(x, contracting, batch), (other, places[: len(contracting)], places[len(contracting) :])]
        self.random.shuffle(sides)
        attributes = {}
        for name, (_, summed, shared) in zip(("lhs", "rhs"), sides, strict=True):
            attributes |= {f"{name}_contracting_dims": tuple(summed), f"{name}_batch_dims": tuple(shared)}
        return self.apply("dot", sides[0][0], sides[1][0], **attributes)

    def transpose(self, x):
        return graph.transpose(x, self.random.sample(range(len(x.shape)), len(x.shape)))

    def reshape(self, x):
        axis, shape = self.axis(x), list(x.shape)
        factor = self.random.choice([n for n in (1, 2, 3, 4, 8) if shape[axis] % n == 0])
        shape[axis : axis + 1] = self.random.sample([factor, shape[axis] // factor], 2)
        if self.random.random() < 0.3:
            self.random.shuffle(shape)
        if self.random.random() < 0.6:
            axis = self.random.randrange(len(shape) - 1)
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        return graph.reshape(x, shape)

    def slice(self, x):
        def bounds(extent):
            start = self.random.choice([0, 0, extent // 3])
            return (
                start,
                self.random.choice([extent, extent - extent // 4]),
                self.random.choice([1, 1, 1, 2, 3, 5]),
            )

        return self.apply("slice", x, slice=tuple(map(bounds, x.shape)))

    def pad(self, x):
        def amounts(extent):
            least = -1 if isinstance(extent, int) else 0
            return (
                self.random.randint(least, 2),
                self.random.randint(least, 2),
                self.random.choice([0, 0, 0, 1, 2]),
            )

        self.fixed(len(x.shape))
        return self.apply("pad", x, self.scalar(), padding=tuple(map(amounts, x.shape)))

    def reverse(self, x):
        return self.apply("reverse", x, dimensions=(self.axis(x),))

    def broadcast(self, x):
        axis = self.random.randint(0, len(x.shape))
        shape = (*x.shape[:axis], self.random.choice(self.extents), *x.shape[axis:])
        return graph.broadcast(x, shape, [other for other in range(len(shape)) if other != axis])

    def concatenate(self, x):
        return self.apply("concatenate", x, self.like(x.shape), dimensions=(self.axis(x),))

    def window_of(self, rank, dilated=True):
        def some(*choices):
            return tuple(self.random.choices(choices, k=rank))

        pads = [(0, 0), (1, 1), (0, 1), (2, -1)][: 3 + dilated]
        window = {"size": some(1, 2, 3), "stride": some(1, 1, 2), "pad": some(*pads)}
        return window | ({"lhs_dilate": some(1, 1, 1, 2), "rhs_dilate": some(1, 1, 1, 2)} if dilated else {})

    def convolution(self, x):
        if self.portable:  # given no image, XLA leaves out the products with padding, even those with NaN
            self.fixed(*x.shape)
        spatial = "012"[: len(x.shape) - 2]
        image, kernel, result = (
            "".join(self.random.sample(letters + spatial, len(spatial) + 2)) for letters in ("bf", "io", "bf")
        )
        features, window = x.shape[image.index("f")], self.window_of(len(spatial))
        groups = self.random.choice(
            [n for n in (1, 1, 2, 3, features) if isinstance(n, int) and n and features % n == 0]
        )
        extents = {"i": features // groups, "o": groups * self.random.choice([1, 2, 8, 20])}
        extents |= dict(zip(spatial, window["size"], strict=True))
        weights = self.fresh([extents[letter] for letter in kernel])
        if self.portable:  # XLA may skip products with padding, and multiply other groups by zeros
            x, weights = (self.bounded(self.without_nan(y)) if y is weights or groups > 1 else y for y in (x, weights))
        labels = f"{image}_{kernel}->{result}"
        return self.apply("convolution", x, weights, window=window, dim_labels=labels, feature_group_count=groups)

    def window(self, x):
        return self.fold("reduce-window", x, window=self.window_of(len(x.shape)))

    def pool_gradient(self, x):
        window, combiner = self.window_of(len(x.shape), dilated=False), self.combiner()
        if self.portable:  # XLA's CPU back end may select padding, which its own evaluator never does
            del window["pad"]
            self.fixed(len(x.shape))
        source = self.apply("reduce-window", x, self.initial(combiner), window=window, to_apply=combiner)
        operands, functions = (x, source, self.initial(combiner)), {"select": self.compare("GE"), "scatter": combiner}
        return self.bounded(self.apply("select-and-scatter", *operands, window=window, **functions))

    def positions(self, shape):
        """Indices of which some are out of range."""
        x = self.like(shape)
        if self.is_exact and self.dtype.bits >= 8:
            return traced(x).apply("remainder", 9).node
        return traced(x if self.is_exact else graph.apply("real", x)).to(dtypes.s32).node

    def gather(self, x):
        axis, indices = self.axis(x), self.positions(self.shape(1))
        self.fixed(x.shape[axis])
        at = self.random.randrange(len(x.shape))
        return self.apply(
            "gather",
            x,
            indices,
            offset_dims=tuple(other for other in range(len(x.shape)) if other != at),
            collapsed_slice_dims=(axis,),
            start_index_map=(axis,),
            index_vector_dim=1,
            slice_sizes=(*x.shape[:axis], 1, *x.shape[axis + 1 :]),
        )

    def scatter(self, x):
        axis, indices = self.axis(x), self.positions(self.shape(1))
        updates = self.like((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
        return self.apply(
            "scatter",
            x,
            indices,
            updates,
            update_window_dims=tuple(other for other in range(len(x.shape)) if other != axis),
            inserted_window_dims=(axis,),
            scatter_dims_to_operand_dims=(axis,),
            index_vector_dim=1,
            to_apply=self.combiner(),
        )

    def dynamic_slice(self, x):
        window = tuple(self.random.choice([extent, (extent + 1) // 2]) for extent in x.shape)
        return self.apply("dynamic-slice", x, *(self.positions(()) for _ in x.shape), dynamic_slice_sizes=window)

    def update(self, x):
        part = self.random.choice([self.dynamic_slice(x), self.binary(self.dynamic_slice(x)), self.like(x.shape)])
        return self.apply("dynamic-update-slice", x, part, *(self.positions(()) for _ in x.shape))

    def sort(self, x):
        order = {"dimensions": (self.axis(x),), "to_apply": self.compare("LT"), "is_stable": True}
        return self.apply("sort", self.without_nan(x), **order)

    def top(self, x):
        self.fixed(x.shape[-1])
        count, largest = self.random.randint(1, x.shape[-1]), self.random.random() < 0.5
        return graph.unpack(self.apply("topk", self.without_nan(x), k=count, largest=largest))[0]

    # Control flow

    def inner_results(self, values):
        """New values of the same types, made inside a function that has only these."""
        outer, self.pool, self.is_nested = (self.pool, self.is_nested), list(values), True
        try:
            self.grow(self.random.randint(0, 3))
            self.pool.append(self.update(values[0]))
            return [self.random.choice([x for x in self.pool if x.shape == value.shape]) for value in values]
        finally:
            self.pool, self.is_nested = outer

    def state_for(self, x):
        if self.is_nested and self.random.random() < 0.7:
            raise IndexError
        return [x, self.like(x.shape), self.random.choice(self.pool)]

    def loop(self, x):
        state = graph.pack([graph.constant(0, dtypes.s32), *self.state_for(x)])
        tested, given = (parameter(0, state.type) for _ in range(2))
        rounds = graph.constant(self.random.randrange(4), dtypes.s32)
        condition = self.define([tested], graph.apply("compare", graph.unpack(tested)[0], rounds, direction="LT"))
        counter, *values = graph.unpack(given)
        following = [graph.apply("add", counter, graph.constant(1, dtypes.s32)), *self.inner_results(values)]
        final = self.apply("while", state, condition=condition, body=self.define([given], graph.pack(following)))
        return self.apply("subtract", *graph.unpack(final)[1:3])

    def branch(self, x):
        state = graph.pack(self.state_for(x))
        assert isinstance(state.type, TupleType)
        givens = [parameter(0, state.type) for _ in range(3)]
        functions = tuple(self.define([p], graph.pack(self.inner_results(graph.unpack(p)))) for p in givens)
        selector = traced(self.positions(())).to(dtypes.s32).node
        chosen = self.apply("conditional", selector, state, state, state, branch_computations=functions)
        return self.apply("subtract", *graph.unpack(chosen)[:2])


def random_inputs(module, seed, **named_sizes):
    generator = np.random.default_rng(seed)
    known = {sizes.Symbol(name): size for name, size in named_sizes.items()}
    shapes = [[sizes.substitute(extent, known) for extent in node.shape] for node in module.entry.parameters]
    pairs = zip(module.entry.parameters, shapes, strict=True)
    return [random_values(generator, node.dtype, shape) for node, shape in pairs]


def random_values(generator, dtype, shape):
    values = np.asarray(generator.integers(-9, 10, shape))
    if dtype.kind is Kind.COMPLEX:
        values = values + 1j * generator.integers(-9, 10, shape)
    elif dtype.is_float:
        # So few that most sums have none.
        is_special = generator.random(shape) < min(0.2, generator.choice([0, 2, 8]) / max(1, values.size))
        values = np.where(is_special, generator.choice([np.nan, np.inf, -np.inf, -0.0], shape), values)
    return np.asarray(values).astype(dtype.numpy)
