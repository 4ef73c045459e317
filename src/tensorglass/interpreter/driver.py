"""Running functions on a stack of our own, so that recursion can go far deeper than Python's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.primitives.context import Jump

DEEPEST_STACK = 1_000_000
"""In unfinished calls. One that is the last thing its function does is not counted."""

Steps = Sequence[tuple[Node, Sequence[Node]]]
"""Each node, with the operands that it is the last to use."""


class _Frame:
    __slots__ = ("result", "steps", "values", "waiting")

    def __init__(self, function: Function, steps: Steps, arguments: Sequence[Any]) -> None:
        self.values = dict(zip(function.parameters, arguments, strict=True))
        self.steps = iter(steps)
        self.result = self.waiting = function.result


class Driver(ABC):
    """Follows calls, branches and loops. What a single node computes is left to `evaluate`."""

    def __init__(self) -> None:
        self.steps: dict[Function, Steps] = {}

    @abstractmethod
    def evaluate(self, node: Node, *operands: Any) -> Any:
        """The value of a node, or the `Jump` that will give it."""

    def shortcut(self, function: Function) -> Callable[[Sequence[Any]], Any] | None:
        """A way to run a whole function at once, if there is one."""
        return None

    def call(self, function: Function, *arguments: Any) -> Any:
        stack: list[_Frame | Callable[[Any], Any]] = []
        value: Any = Jump(function, arguments)
        while True:
            if isinstance(value, Jump):
                value = self._enter(value, stack)
            elif not stack:
                return value
            elif isinstance(top := stack.pop(), _Frame):
                top.values[top.waiting] = value
                value = self._advance(top, stack)
            else:
                value = top(value)

    def _enter(self, jump: Jump, stack: list[Any]) -> Any:
        function = jump.function
        if jump.then:
            stack.append(jump.then)
        if run := self.shortcut(function):
            return run(jump.arguments)
        if len(stack) > DEEPEST_STACK:
            raise Error(f"calls are nested more than {DEEPEST_STACK:,} deep", function.location)
        if function not in self.steps:
            self.steps[function] = _steps_of(function)
        return self._advance(_Frame(function, self.steps[function], jump.arguments), stack)

    def _advance(self, frame: _Frame, stack: list[Any]) -> Any:
        """Go on to the end of a function, or to its next jump."""
        values = frame.values
        for node, finished in frame.steps:
            value = self.evaluate(node, *[values[operand] for operand in node.operands])
            for operand in finished:
                del values[operand]
            if isinstance(value, Jump):
                if node is not frame.result:
                    frame.waiting = node
                    stack.append(frame)
                return value
            values[node] = value
        return values[frame.result]


def _steps_of(function: Function) -> Steps:
    needed = set(post_order([function.result], set(function.parameters)))
    nodes = [node for node in function.nodes if node in needed]
    last_user = {operand: node for node in nodes for operand in node.operands}
    return [(node, [x for x in set(node.operands) if last_user[x] is node]) for node in nodes]
