"""The loop IR does not depend on where nodes happen to lie in memory."""

import itertools

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.loops import Clamped, nodes_in
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType


def test_the_unnamed_nodes_of_an_index_come_in_the_order_of_their_use():
    nodes = [Node("load", type=TensorType(dtypes.s32)) for _ in range(3)]
    for order in itertools.permutations(nodes):
        a, b, c = (Clamped(node, 99).size for node in order)
        assert nodes_in(1000 * a + sizes.floor_divide(b, 7) + c + sizes.modulo(b, 3)) == order
