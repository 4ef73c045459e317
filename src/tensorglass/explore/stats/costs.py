"""What one node costs, as far as the program says: arithmetic, and bytes to and from memory."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

from tensorglass.explore.measures import Ruler
from tensorglass.formats.hlo.attributes import read_attribute
from tensorglass.importers.dialects import is_foreign
from tensorglass.importers.regions import Overview
from tensorglass.infer.checker import verify_use
from tensorglass.ir.attributes import Verbatim, references_in
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import TensorType
from tensorglass.matching.matches import match
from tensorglass.matching.value_patterns import constant_data
from tensorglass.passes.legalize import target_of
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext, pick
from tensorglass.primitives.op import Category
from tensorglass.primitives.opaque import COLLECTIVES
from tensorglass.primitives.products import convolution_axes
from tensorglass.primitives.windows import Window

PASSES_ON = {"tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency", "domain", "after-all"}
"""These give the very memory that they are given."""
_TOUCHES_NOTHING = {*PASSES_ON, "parameter", "constant", "call", "while", "conditional", "if", "match"}
_TOUCHES_NOTHING |= {"closure", "apply", "construct"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_NO_ARITHMETIC = {*PASSES_ON, "concatenate", "dynamic-update-slice", "get-dimension-size", "partition-id", "replica-id"}
_NO_ARITHMETIC |= {"infeed", "outfeed", "dynamic-reshape", "set-dimension-size", *COLLECTIVES}
_PER_ELEMENT = {
    "cumulate": 1,
    "batch-norm-inference": 4,
    "batch-norm-training": 8,
    "batch-norm-grad": 10,
    "rng-bit-generator": 0,
}
_REMARKS = {"Sharding", "xla.sdy.FuncResultSharding", "LayoutConstraint", "annotate_device_placement", "SetBound"}
_REMARKS |= {"SPMDFullToShardShape", "SPMDShardToFullShape", "AssumeGatherIndicesInBound", "Noop"}
"""Custom calls that tell XLA something about a value, and leave it as it is."""
_TOUCHES_NOTHING_IN_XLA = {
    *_REMARKS,
    "AllocateBuffer",
    "ConcatBitcast",
    "PrepareAsyncCallStart",
    "PrepareAsyncCallDone",
}
_NO_ARITHMETIC_IN_XLA = {*_TOUCHES_NOTHING_IN_XLA, "MoveToHost", "MoveToDevice", "SliceToDynamic", "PadToStatic"}
_CUDNN_CONVOLUTIONS = {
    "__cudnn$convForward": (0, 1, 2),
    "__cudnn$convBiasActivationForward": (0, 1, 2),
    "__cudnn$convBackwardInput": (2, 1, 0),
    "__cudnn$convBackwardFilter": (0, 2, 1),
}
"""Each has the attributes of the forward convolution. These are the positions of that one's input, kernel and result
among the first two operands and the result."""


def is_remark(node: Node) -> bool:
    return node.op == "custom-call" and len(node.operands) == 1 and target_of(node) in _REMARKS


def collective_kind(node: Node) -> str | None:
    """An asynchronous one counts where it starts."""
    return kind if (kind := node.op.removesuffix("-start")) in COLLECTIVES else None


def callees_of(node: Node, module: Module) -> list[Function]:
    return [module.functions[name] for name in references_in(node.attributes) if name in module.functions]


def runs_callees(node: Node) -> bool:
    """Whether its functions run as programs, rather than as the inside of a kernel."""
    if node.op not in OPS and "." in node.op:  # a foreign op with subgraphs, or one that the model defines
        return bool(references_in(node.attributes))
    return node.op in ("call", "while", "conditional", "if", "match", "closure", "async-start", "call-start")


class Costs:
    def __init__(self, module: Module, ruler: Ruler) -> None:
        self.module, self.ruler = module, ruler
        self._formulas: dict[Hashable, int | None] = {}
        self._inside: dict[Function, int] = {}
        self.unknown: dict[Node, None] = {}
        """Those that were met, whose arithmetic is not known and counts as none."""
        self._expansions: Mapping[Node, Sequence[Node]] = {}
        with suppress(Error):  # then its ops are unknown
            self._expansions = Overview(module).primitives() if is_foreign(module) else {}

    def flops(self, node: Node) -> int:
        """Any op on an element counts as one, and a multiply-add as two. A fusion includes all inside it."""
        category = OPS[node.op].category if node.op in OPS else None
        if category is None and node in self._expansions:
            return self._foreign_flops(node)
        if node.op in ("fusion", "fusion-start"):
            return sum(map(self._flops_inside, callees_of(node, self.module)))
        if category is Category.ELEMENTWISE:
            return self.ruler.elements(node.type)
        if category in (Category.VIEW, Category.STRUCTURE) or node.op in _NO_ARITHMETIC:
            flops = None if node.op == "launch" else 0
        elif category is None:
            flops = 0 if node.op.endswith(("-start", "-update", "-done")) else self._declared(node)
        else:
            key = node.op, id(node.attributes), id(node.type), *(id(x.type) for x in node.operands)
            flops = (
                self._formulas[key] if key in self._formulas else self._formulas.setdefault(key, self._checked(node))
            )
        if flops is None:
            self.unknown[node] = None
        return flops or 0

    def _foreign_flops(self, node: Node) -> int:
        if runs_callees(node):
            return 0
        if any(runs_callees(made) for made in self._expansions[node]):
            self.unknown[node] = None
        return sum(map(self.flops, self._expansions[node]))

    def _foreign_bytes(self, node: Node) -> int:
        """As if all its primitives were one kernel."""
        made = set(self._expansions[node])
        if runs_callees(node) or all(x.op in ("reshape", "tuple", "get-tuple-element") for x in made):
            return 0
        read = {x: [y for y in made if x in y.operands] for user in made for x in user.operands if x not in made}
        stored = (pair for pair in read.items() if pair[0].op not in ("broadcast", "iota", "size"))
        return self.ruler.bytes(node.type) + sum(self._read(*pair) for pair in stored)

    def _flops_inside(self, function: Function) -> int:
        if function not in self._inside:
            self._inside[function] = 0  # in case it calls itself
            self._inside[function] = sum(self.flops(node) for node in function.nodes if node.operands)
        return self._inside[function]

    def _checked(self, node: Node) -> int | None:
        ctx = OpContext(node, self.module)
        try:
            verify_use(node, ctx)
            if node.op in ("dot", "convolution", "reduce", "reduce-window", "select-and-scatter", "sort", "topk"):
                ctx.op.infer(ctx)
            return self._formula(ctx) if isinstance(ctx.tensors[0], TensorType) else None
        except (Error, IndexError):  # it is ill typed
            return None

    def _formula(self, ctx: OpContext) -> int | None:
        name, size, count = ctx.op.name, self.ruler.size, self.ruler.elements(ctx.node.type)
        first, last = (self.ruler.elements(ctx.tensors[position]) for position in (0, -1))
        combiner = sum(map(self._flops_inside, callees_of(ctx.node, self.module)))
        match name:
            case "dot" | "scaled-dot":
                return 2 * count * math.prod(map(size, pick(ctx.tensors[0].shape, ctx["lhs_contracting_dims"])))
            case "convolution":
                return self._convolution(ctx)
            case "reduce" | "reduce-window" | "sort":
                return count * size(ctx.op.steps(ctx)) * combiner
            case "topk":
                return first * size(ctx.op.steps(ctx))
            case "select-and-scatter":
                return self.ruler.elements(ctx.tensors[1]) * math.prod(map(size, Window(ctx).shape))
            case "scatter":
                return last * combiner
            case "fft":
                return round(5 * max(first, count) * math.log2(max(1, math.prod(ctx["fft_length"]))))
            case "cholesky" | "triangular-solve":
                return count * size(ctx.tensors[0].shape[-1]) // (3 if name == "cholesky" else 1)
        return _PER_ELEMENT[name] * first if name in _PER_ELEMENT else None

    def _convolution(self, ctx: OpContext) -> int:
        """Products with padding, or with the holes of a dilated input, do not count."""
        (image_axes, kernel_axes, _), window, size = convolution_axes(ctx), Window(ctx), self.ruler.size
        batch, _, *extents = map(size, pick(ctx.tensors[0].shape, image_axes))
        outputs, inputs, *taps = map(size, pick(ctx.tensors[1].shape, kernel_axes))
        total = 2 * batch // ctx["batch_group_count"] * outputs * inputs
        each = zip(
            extents, taps, window.positions(extents), window.strides, window.dilations, window.padding, strict=True
        )
        for extent, count, positions, stride, dilation, (low, _, holes) in each:
            # Taps and positions play the same part, so go through whichever are fewer.
            (few, gap), (many, step) = sorted([(count, dilation), (size(positions), stride)])
            total *= sum(_hits(at * gap - size(low), step, many, extent, size(holes) + 1) for at in range(few))
        return int(total)

    def _of_cudnn(self, node: Node, order: Sequence[int]) -> int | None:
        if len(node.operands) < 2:
            return None
        types = [node.operands[0].type, node.operands[1].type, (*node.type.parts, node.type)[0]]
        image, kernel, result = (Node("parameter", type=types[position]) for position in order)
        given = ((name, node.attributes.get(name)) for name in OPS["convolution"].attributes)
        attributes = {name: read_attribute("convolution", name, x.text) for name, x in given if isinstance(x, Verbatim)}
        return self._checked(Node("convolution", (image, kernel), attributes, result.type))

    def _declared(self, node: Node) -> int | None:
        """A custom call may say what it costs, or that it is a matrix product or a convolution."""
        if (target := target_of(node)) in _NO_ARITHMETIC_IN_XLA:
            return 0
        if target in _CUDNN_CONVOLUTIONS:
            return self._of_cudnn(node, _CUDNN_CONVOLUTIONS[target])
        settings = getattr(node.attributes.get("backend_config"), "text", "").replace("\\", "")
        if found := re.search(r'"cost_estimate":\s*\{[^}]*"flops":\s*"?(\d{1,30})', settings):
            return int(found[1])
        found = re.search(r'"lhs_contracting_dimensions":\s*\[([\d", ]*)\]', settings)
        if not (found and node.operands and isinstance(left := node.operands[0].type, TensorType)):
            return None
        summed = [x for axis, x in enumerate(left.shape) if str(axis) in re.findall(r"\d+", found[1])]
        return 2 * self.ruler.elements(node.type) * math.prod(map(self.ruler.size, summed))

    def bytes_moved(self, node: Node) -> int:
        """As if each operand were read once and each result written once, and nothing stayed in a cache."""
        if node.op in _TOUCHES_NOTHING or node.op.endswith(("-update", "-done", "async-start", "call-start")):
            return 0
        if node.op == "custom-call" and target_of(node) in _TOUCHES_NOTHING_IN_XLA:
            return 0
        if node.op not in OPS and node in self._expansions:
            return self._foreign_bytes(node)
        callees = callees_of(node, self.module) if node.op == "fusion" else ()
        if not callees:
            return self._written(node) + sum(self._read(x, [node]) for x in dict.fromkeys(node.operands))
        function = callees[0]
        users: dict[Node, list[Node]] = {parameter: [] for parameter in function.parameters}
        for inner in function.nodes:
            for operand in inner.operands:
                if operand in users:
                    users[operand].append(inner)
        results = function.result.operands if function.result.op == "tuple" else [function.result]
        return sum(map(self._written, results)) + sum(self._read(*pair) for pair in users.items())

    def _written(self, node: Node) -> int:
        is_update = node.op == "dynamic-update-slice" and len(node.operands) > 1
        return self.ruler.bytes(node.operands[1].type if is_update else node.type)

    def _read(self, operand: Node, users: Sequence[Node]) -> int:
        whole, parts = self.ruler.bytes(operand.type), 0
        for user in users:
            if user.operands[0] is not operand or not (user.op in _READS_A_PART or user.op == "dynamic-update-slice"):
                return whole
            parts += self.ruler.bytes(user.type) if user.op in _READS_A_PART else 0
        return min(whole, parts)


def _hits(start: int, step: int, count: int, extent: int, spacing: int) -> int:
    """How many of `count` places, from `start` on, fall on one of `extent` elements that lie `spacing` apart from 0."""
    first, last = max(0, -(start // step)), min(count - 1, ((extent - 1) * spacing - start) // step)
    common = math.gcd(step, spacing)
    if start % common:
        return 0
    period = spacing // common
    hit = -start // common * pow(step // common, -1, period)
    return max(0, (last - hit) // period - (first - 1 - hit) // period)


def trip_count(node: Node, module: Module) -> int | None:
    """Of a `while`: what XLA has noted, or what a counter that steps from a constant to a constant shows."""
    settings = getattr(node.attributes.get("backend_config"), "text", "")
    if found := re.search(r"known_trip_count\W+n\W+(\d{1,18})", settings):
        return int(found[1])
    condition, body = (module.functions.get(getattr(node.attributes.get(x), "name", "")) for x in ("condition", "body"))
    test = condition and match(
        "compare(get-tuple-element(parameter, index=$at), $end=constant, direction=LT)", condition
    )
    if not (test and body and node.operands and type(at := test["at"]) is int and at >= 0):
        return None
    start = match(f"tuple & operand({at}, through($start=constant, copy))", node.operands[0])
    step = match(f"tuple & operand({at}, add(get-tuple-element(parameter, index={at}), $step=constant))", body)
    if not (start and step):
        return None
    numbers = [constant_data(x) for x in (start["start"], test["end"], step["step"])]
    if not all(x is not None and not x.shape and x.dtype.kind in "iu" for x in numbers):
        return None
    first, end, stride = (int(x) for x in numbers if x is not None)
    return max(0, -((first - end) // stride)) if stride > 0 else None
