"""Drawing a large function as the groups that it folds into."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tensorglass.explore.drawing.dot import FAINT, INPUT_FILL, LINE, OP_FILL, OUTPUT_FILL, Dot, lines, text
from tensorglass.explore.scopes import NodeGroup, fold
from tensorglass.ir.nodes import Function, Node
from tensorglass.matching.value_patterns import constant_data

Edge = tuple[str, str]
_MOST_GROUPS = 28
_MOST_EDGES = 28


def folded(function: Function, nodes: Sequence[Node], tint: Callable[[Node], str | None]) -> Dot:
    """A drawing with a box for each group of nodes. A group takes the first tint that any of its nodes has."""
    dot = Dot(f"@{function.name}: {len(nodes):,} nodes, folded by scope")
    box_of: dict[Node, str] = {}
    for member in _frontier(fold(function, nodes)):
        if isinstance(member, NodeGroup):
            colour = next(filter(None, map(tint, member.nodes())), None)
            box = _draw_group(dot, member, function, colour)
            box_of.update(dict.fromkeys(member.nodes(), box))
        else:
            box_of[member] = _draw_op(dot, member, function, tint(member))
    left_out = _draw_edges(dot, box_of)
    notes = ["--around NODE draws the nodes near one"]
    if left_out:
        notes.append(f"{left_out} thinner edges are left out")
    dot.node(lines(*(text(note, 9, FAINT) for note in notes)), "note", shape="note")
    return dot


def _draw_group(dot: Dot, group: NodeGroup, function: Function, colour: str | None) -> str:
    example = group.landmark()
    notes = [
        f"{group.size:,} nodes: {', '.join(group.main_ops())}",
        f"such as %{example.name or function.names[example]}",
    ]
    label = lines(text(group.title, bold=True), *(text(note, 9, FAINT) for note in notes))
    return dot.node(label, "group", shape="folder", style="filled", fillcolor=colour or "#f3f4f6")


def _draw_op(dot: Dot, node: Node, function: Function, colour: str | None) -> str:
    if node.op == "parameter":
        fill = INPUT_FILL
    elif node is function.result:
        fill = OUTPUT_FILL
    else:
        fill = OP_FILL
    label = lines(text(node.op, bold=True), text(f"%{node.name or function.names[node]}", 9, FAINT))
    return dot.node(label, "op", style="filled,rounded", fillcolor=colour or fill)


def _draw_edges(dot: Dot, box_of: Mapping[Node, str]) -> int:
    """Link the boxes, more thickly the more values flow between them, and return how many edges were left out."""
    uses = dict.fromkeys((operand, box) for node, box in box_of.items() for operand in node.operands)
    edges = Counter(
        (box_of[operand], box) for operand, box in uses if box_of[operand] != box and constant_data(operand) is None
    )
    strongest = _strongest(edges)
    shown = [edge for edge in edges if edge in strongest or len(edges) <= _MOST_EDGES]
    for edge in shown:
        weight = edges[edge].bit_length()
        width = round(min(4, 0.6 + weight * 0.4), 1)
        dot.edge(*edge, penwidth=width, weight=weight, color=LINE if edge in strongest else "#dde0e5")
    return len(edges) - len(shown)


def _strongest(edges: Counter[Edge]) -> set[Edge]:
    """The heaviest edge out of each box, and the heaviest into it."""
    outgoing: dict[str, Edge] = {}
    incoming: dict[str, Edge] = {}
    for edge, _ in edges.most_common():
        source, target = edge
        outgoing.setdefault(source, edge)
        incoming.setdefault(target, edge)
    return {*outgoing.values(), *incoming.values()}


def _frontier(whole: NodeGroup) -> Sequence[NodeGroup | Node]:
    """Unfold the largest groups while there is room, as long as that shows groups rather than single nodes."""
    members = list(whole.members)
    groups = [member for member in members if isinstance(member, NodeGroup)]
    for group in sorted(groups, key=lambda group: -group.size):
        subgroups = [member for member in group.members if isinstance(member, NodeGroup)]
        inner = [NodeGroup(group.path_to(subgroup), subgroup.members) for subgroup in subgroups]
        if inner and len(members) + len(inner) <= _MOST_GROUPS:
            position = members.index(group)
            members[position : position + 1] = inner
    return members
