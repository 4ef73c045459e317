"""Holding the loops of a hand-written kernel to what their modes need.

A kernel means what it does when every loop runs in order. A loop keeps another mode only if that is
certain to give the same result, and otherwise runs serially.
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
    statements_in,
    stored_by,
)
from tensorglass.ir.loops import nodes_in as nodes_of_index
from tensorglass.ir.nodes import Node, post_order
from tensorglass.ir.sizes import Size, Symbol, leaves
from tensorglass.kernels.verify.proofs import Access, Facts, accesses_in

_MOST_COPIES = 512


def settle_modes(kernel: Kernel) -> tuple[Block, list[str]]:
    """The body, and a note for each loop that lost its mode."""
    plain, notes = _without_threads(kernel.body), list[str]()
    written = stored_by(plain)
    body, repeated = _self_contained(_settled(plain, Facts(), 1, True, notes))
    if any(node.attributes.get("buffer") in written for node in repeated):
        notes = []  # a load that was repeated might find another value, so no loop can be parallel
        body = _settled(plain, Facts(), 1, False, notes)
    return body, notes


def _without_threads(block: Block) -> Block:
    """Nothing proves that the barriers of a written kernel suffice, so one thread does the work of each block."""
    statements: list[Statement] = []
    for statement in block:
        match statement:
            case For(mode=mode, body=body):
                mode = {Mode.BLOCK: Mode.PARALLEL, Mode.THREAD: Mode.SERIAL}.get(mode, mode)
                statements.append(replace(statement, mode=mode, body=_without_threads(body)))
            case If(condition, body):
                statements.append(If(condition, _without_threads(body)))
            case Local(buffer):
                statements.append(Local(buffer))
            case Shuffle():
                statements.append(_as_a_loop(statement))
            case Node() | Store() | Prefetch():
                statements.append(statement)
    return tuple(statements)


def _as_a_loop(shuffle: Shuffle) -> For:
    size, step = shuffle.source.type.size, shuffle.distance * shuffle.source.type.shape[1]
    position = Symbol("shuffled", size)
    value = load(shuffle.source, position.size + step - 2 * step * (position.size // step % 2))
    return For(position, size, Mode.SERIAL, (value, Store(shuffle.target, position.size, value)))


def _settled(block: Block, facts: Facts, copies: float, may_be_parallel: bool, notes: list[str]) -> Block:
    statements = []
    for statement in block:
        if isinstance(statement, For):
            if (refusal := _obstacle(statement, facts, copies, may_be_parallel)) is not None:
                notes.append(f"the {statement.mode} loop {statement.variable} runs serially, since {refusal}")
                statement = replace(statement, mode=Mode.SERIAL)
            more = _longest(statement) if statement.mode is Mode.UNROLLED else 1
            goes_on = statement.mode is Mode.PARALLEL and len(statement.body) == 1
            body = _settled(statement.body, facts.inside(statement), copies * more, goes_on, notes)
            statement = replace(statement, body=body)
        elif isinstance(statement, If):
            statement = replace(statement, body=_settled(statement.body, facts.inside(statement), copies, False, notes))
        statements.append(statement)
    return tuple(statements)


def _longest(loop: For) -> float:
    return sizes.interval(loop.extent)[1]


def _obstacle(loop: For, facts: Facts, copies: float, may_be_parallel: bool) -> Refusal | None:
    if loop.mode is Mode.SERIAL:
        return None
    if loop.mode is Mode.UNROLLED:
        is_short = copies * _longest(loop) <= _MOST_COPIES
        return None if is_short else Refusal("it would make more than {most} copies", most=_MOST_COPIES)
    if loop.mode is Mode.VECTOR:
        if _longest(loop) > MOST_LANES:
            return Refusal("it may have more than {most} iterations", most=MOST_LANES)
        if any(isinstance(x, For | Local) for x in statements_in(loop.body)):
            return Refusal("it has a loop or a buffer inside")
    elif not may_be_parallel or not all(isinstance(x, Symbol) and x.extent is None for x in leaves(loop.extent)):
        return Refusal("it depends on what is around it")
    return _dependence(loop, facts)


def _dependence(loop: For, facts: Facts) -> Refusal | None:
    inside = list(statements_in(loop.body))
    private = {x.buffer for x in inside if isinstance(x, Local)}
    accesses = list(accesses_in(loop.body, facts.inside(loop)))
    for buffer in dict.fromkeys(x.buffer for x in inside if isinstance(x, Store) and x.buffer not in private):
        if not _are_apart(loop, inside, [access for access in accesses if access.buffer is buffer]):
            return Refusal("two iterations may touch the same element of %{buffer.name}", buffer=buffer)
    return None


def _are_apart(loop: For, inside: Sequence[Statement], accesses: Sequence[Access]) -> bool:
    """Whether the iteration can be told from the position alone, as `position % period // stride`."""
    variables = {loop.variable, *(x.variable for x in inside if isinstance(x, For))}
    values = {x for x in inside if isinstance(x, Node)}

    def is_invariant(monomial: sizes.Monomial, _: int) -> bool:
        term = sizes.product(atom.size for atom in monomial)
        return variables.isdisjoint(leaves(term)) and values.isdisjoint(nodes_of_index(term))

    def is_common(monomial: sizes.Monomial, coefficient: int) -> bool:
        is_in_all = all(sizes.terms(access.index).get(monomial) == coefficient for access in accesses)
        return is_in_all and is_invariant(monomial, coefficient)

    origin = sizes.split_terms(accesses[0].index, is_common)[0]
    if not (stride := sizes.stride(accesses[0].index, loop.variable)):
        return False
    sign = -1 if sizes.at_most(stride, 0) else 1
    stride, own = sign * stride, sign * stride * loop.variable.size
    if sizes.split_terms(stride, is_invariant)[0] != stride:
        return False
    rests = {access: sign * (access.index - origin) - own for access in accesses}

    def fits(period: Size | None) -> bool:
        for access, rest in rests.items():
            fine = rest if period is None else sizes.split_terms(rest, lambda m, c: _term(m, c) % period != 0)[0]
            if not (access.facts.within(fine, stride) and (period is None or access.facts.within(own + fine, period))):
                return False
        return True

    # The step of any other variable may be the period, and so may a constant distance.
    terms = (term for rest in rests.values() for term in sizes.terms(rest).items())
    periods = {_term([x for x in monomial if is_invariant((x,), 1)], abs(c)) for monomial, c in terms}
    return any(map(fits, [None, *sorted(periods, key=str)]))


def _term(monomial: Sequence[sizes.Atom], coefficient: int) -> Size:
    return coefficient * sizes.product(atom.size for atom in monomial)


def _self_contained(body: Block) -> tuple[Block, list[Node]]:
    """Repeat values so that none is used across the edge of a parallel loop. Also returns those values."""
    outer = {statement for statement in body if isinstance(statement, Node)}
    statements, repeated, at_hand = list[Statement](), list[Node](), set[Node]()
    for statement in body:
        used = [node for inner in statements_in([statement]) for node in _used_by(inner) if node in outer]
        if isinstance(statement, For) and statement.mode is Mode.PARALLEL:
            missing, at_hand = tuple(post_order(used)), set()
            statements.append(_beginning_with(statement, missing))
        else:
            missing = tuple(post_order(used, at_hand))
            statements += [*missing, statement]
            at_hand.update(missing, [statement] if isinstance(statement, Node) else [])
        repeated += missing
    return tuple(statements), repeated


def _beginning_with(loop: For, nodes: Block) -> For:
    match loop.body:
        case (For(mode=Mode.PARALLEL) as inner,):
            return replace(loop, body=(_beginning_with(inner, nodes),))
    return replace(loop, body=nodes + loop.body)


def _used_by(statement: Statement) -> Sequence[Node]:
    match statement:
        case Node():
            return statement.operands
        case Store(_, index, value):
            return value, *nodes_of_index(index)
        case For(_, extent):
            return nodes_of_index(extent)
        case If(condition):
            return [condition]
    return []
