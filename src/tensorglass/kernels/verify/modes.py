"""Checking the loop modes of a hand-written kernel, and making serial each loop that is not provably safe.

A kernel means what it does when every loop runs in order. A loop stays parallel, vector or unrolled
only if that is certain to give the same result.
"""

from collections.abc import Sequence
from dataclasses import replace

from tensorglass.ir import sizes
from tensorglass.ir.errors import Refusal
from tensorglass.ir.loops import (
    MOST_LANES,
    Block,
    For,
    If,
    Kernel,
    Local,
    Mode,
    Prefetch,
    Shuffle,
    Statement,
    Store,
    load,
    nodes_in,
    statements_in,
    stored_by,
)
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Symbol, leaves
from tensorglass.kernels.lower.parts import is_choice, tests_only_sizes
from tensorglass.kernels.verify.proofs import Facts
from tensorglass.kernels.verify.races import racy_buffer

_MOST_UNROLLED_COPIES = 512
_WITHOUT_THREADS = {Mode.BLOCK: Mode.PARALLEL, Mode.THREAD: Mode.SERIAL}


def serialise_unsafe_loops(kernel: Kernel) -> tuple[Block, list[str]]:
    """Return a safe body for a kernel, and a note for each loop that lost its mode."""
    plain = _without_threads(kernel.body)
    notes: list[str] = []
    checked = _check_modes(plain, Facts(), copies=1, may_be_parallel=True, notes=notes, may_choose=True)
    body, recomputed = _rematerialise(checked)
    written = stored_by(plain)
    if any(node.attributes.get("buffer") in written for node in recomputed):
        notes = []  # a load that is repeated might find another value, so no loop can be parallel
        body = _check_modes(plain, Facts(), copies=1, may_be_parallel=False, notes=notes)
    return body, notes


def _without_threads(block: Block) -> Block:
    """Let one thread do the work of each GPU block, since nothing proves that a user's barriers suffice."""
    statements: list[Statement] = []
    for statement in block:
        match statement:
            case For(mode=mode, body=body):
                mode = _WITHOUT_THREADS.get(mode, mode)
                statements.append(replace(statement, mode=mode, body=_without_threads(body)))
            case If(condition, body):
                statements.append(If(condition, _without_threads(body)))
            case Local(buffer):
                statements.append(Local(buffer))
            case Shuffle():
                statements.append(_shuffle_as_loop(statement))
            case Node() | Store() | Prefetch():
                statements.append(statement)
    return tuple(statements)


def _shuffle_as_loop(shuffle: Shuffle) -> For:
    size = shuffle.source.type.size
    step = shuffle.distance * shuffle.source.type.shape[1]
    position = Symbol("shuffled", size)
    # The xor in arithmetic: a step forward where the bit is clear, and a step back where it is set.
    bit = position.size // step % 2
    value = load(shuffle.source, position.size + step - 2 * step * bit)
    return For(position, size, Mode.SERIAL, (value, Store(shuffle.target, position.size, value)))


def _check_modes(
    block: Block, facts: Facts, copies: float, may_be_parallel: bool, notes: list[str], may_choose: bool = False
) -> Block:
    """Make the unsafe loops of a block serial. `copies` is how many times the loops around it unroll it."""
    statements = []
    for statement in block:
        if isinstance(statement, For):
            statement = _check_loop(statement, facts, copies, may_be_parallel, notes)
        elif isinstance(statement, If):
            # A test of sizes at the top of a kernel may choose between schedules, each with its own parallel loops.
            chooses = may_choose and may_be_parallel and tests_only_sizes(statement.condition)
            body = _check_modes(statement.body, facts.inside(statement), copies, chooses, notes)
            statement = replace(statement, body=body)
        statements.append(statement)
    return tuple(statements)


def _check_loop(loop: For, facts: Facts, copies: float, may_be_parallel: bool, notes: list[str]) -> For:
    refusal = _why_not(loop, facts, copies, may_be_parallel)
    if refusal is not None:
        notes.append(f"the {loop.mode} loop {loop.variable} runs serially, since {refusal}")
        loop = replace(loop, mode=Mode.SERIAL)
    if loop.mode is Mode.UNROLLED:
        copies *= _most_iterations(loop)
    is_perfectly_nested = loop.mode is Mode.PARALLEL and len(loop.body) == 1
    return replace(loop, body=_check_modes(loop.body, facts.inside(loop), copies, is_perfectly_nested, notes))


def _most_iterations(loop: For) -> float:
    return sizes.interval(loop.extent)[1]


def _why_not(loop: For, facts: Facts, copies: float, may_be_parallel: bool) -> Refusal | None:
    """The reason, if any, that a loop cannot keep its mode."""
    match loop.mode:
        case Mode.SERIAL:
            return None
        case Mode.UNROLLED:
            if copies * _most_iterations(loop) <= _MOST_UNROLLED_COPIES:
                return None
            return Refusal("it would make more than {most} copies", most=_MOST_UNROLLED_COPIES)
        case Mode.VECTOR:
            if _most_iterations(loop) > MOST_LANES:
                return Refusal("it may have more than {most} iterations", most=MOST_LANES)
            if any(isinstance(inner, For | Local) for inner in statements_in(loop.body)):
                return Refusal("it has a loop or a buffer inside")
        case _:
            is_known_at_launch = all(isinstance(atom, Symbol) and atom.extent is None for atom in leaves(loop.extent))
            if not (may_be_parallel and is_known_at_launch):
                return Refusal("it depends on what is around it")
    if buffer := racy_buffer(loop, facts):
        return Refusal("two iterations may touch the same element of %{buffer.name}", buffer=buffer)
    return None


def _rematerialise(body: Block, around: frozenset[Node] = frozenset()) -> tuple[Block, list[Node]]:
    """Recompute values so that none is live into or across a parallel loop. Return the body and those values."""
    top_level = around.union(statement for statement in body if isinstance(statement, Node))
    statements: list[Statement] = []
    recomputed: list[Node] = []
    available: set[Node] = set()
    for statement in body:
        used = [node for inner in statements_in([statement]) for node in _used_by(inner) if node in top_level]
        if isinstance(statement, For) and statement.mode is Mode.PARALLEL:
            missing = tuple(post_order(used))
            statements.append(_prepend_to_task(statement, missing))
            available = set()
        elif isinstance(statement, If) and is_choice(statement):
            chosen, inside = _rematerialise(statement.body, top_level)
            statements += [*post_order([statement.condition]), replace(statement, body=chosen)]
            missing, available = tuple(inside), set()
        else:
            missing = tuple(post_order(used, available))
            statements += [*missing, statement]
            available.update(missing)
            if isinstance(statement, Node):
                available.add(statement)
        recomputed += missing
    return tuple(statements), recomputed


def _prepend_to_task(loop: For, nodes: Block) -> For:
    """Put nodes at the top of the innermost of some nested parallel loops."""
    match loop.body:
        case (For(mode=Mode.PARALLEL) as inner,):
            return replace(loop, body=(_prepend_to_task(inner, nodes),))
    return replace(loop, body=nodes + loop.body)


def _used_by(statement: Statement) -> Sequence[Node]:
    match statement:
        case Node():
            return statement.operands
        case Store(_, index, value):
            return value, *nodes_in(index)
        case For(_, extent):
            return nodes_in(extent)
        case If(condition):
            return [condition]
    return []
