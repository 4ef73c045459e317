"""A trampoline that runs functions on an explicit stack, so that recursion can go far deeper than Python's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Function, Node, post_order
from tensorglass.primitives.context import Jump

DEEPEST_STACK = 1_000_000
"""The limit on unfinished calls. Tail calls do not count."""

Steps = Sequence[tuple[Node, Sequence[Node]]]
"""The nodes of a function in order, each with the operands that are dead after it."""


class _CallFrame:
    """An unfinished call: its live values, its remaining steps, and the node that awaits a callee's result."""

    __slots__ = ("pending", "result", "steps", "values")

    def __init__(self, function: Function, steps: Steps, arguments: Sequence[Any]) -> None:
        self.values = dict(zip(function.parameters, arguments, strict=True))
        self.steps = iter(steps)
        self.result = function.result
        self.pending = function.result


class Driver(ABC):
    """The control flow of a program: calls, branches and loops. A subclass evaluates single nodes.

    A node that needs a call returns a `Jump` instead of recursing. The stack holds the suspended
    frames, and the continuations (`Jump.then`) that turn a callee's result into a value or another jump.
    """

    def __init__(self) -> None:
        self.steps: dict[Function, Steps] = {}

    @abstractmethod
    def evaluate(self, node: Node, *operands: Any) -> Any:
        """The value of a node, or the `Jump` that will give it."""

    def shortcut(self, function: Function) -> Callable[[Sequence[Any]], Any] | None:
        """A callable that runs the whole function at once, such as its native code, if there is one."""
        return None

    def call(self, function: Function, *arguments: Any) -> Any:
        """Run a function to its end, and return its result."""
        stack: list[_CallFrame | Callable[[Any], Any]] = []
        value: Any = Jump(function, arguments)
        while True:
            if isinstance(value, Jump):
                value = self._enter(value, stack)
                continue
            if not stack:
                return value
            top = stack.pop()
            if isinstance(top, _CallFrame):
                top.values[top.pending] = value
                value = self._advance(top, stack)
            else:
                value = top(value)

    def _enter(self, jump: Jump, stack: list[Any]) -> Any:
        """Start a call, and return its result or its first jump."""
        function = jump.function
        if jump.then:
            stack.append(jump.then)
        if run := self.shortcut(function):
            return run(jump.arguments)
        if len(stack) > DEEPEST_STACK:
            raise Error(f"calls are nested more than {DEEPEST_STACK:,} deep", function.location)
        if function not in self.steps:
            self.steps[function] = _steps_of(function)
        return self._advance(_CallFrame(function, self.steps[function], jump.arguments), stack)

    def _advance(self, frame: _CallFrame, stack: list[Any]) -> Any:
        """Run a frame to its result or its next jump. It is pushed back unless that jump is a tail call."""
        values = frame.values
        for node, dead_operands in frame.steps:
            value = self.evaluate(node, *[values[operand] for operand in node.operands])
            for operand in dead_operands:
                del values[operand]
            if isinstance(value, Jump):
                if node is not frame.result:
                    frame.pending = node
                    stack.append(frame)
                return value
            values[node] = value
        return values[frame.result]


def _steps_of(function: Function) -> Steps:
    """Drop dead code and compute liveness, so that each value is freed after its last use."""
    needed = set(post_order([function.result], set(function.parameters)))
    nodes = [node for node in function.nodes if node in needed]
    last_user = {operand: node for node in nodes for operand in node.operands}
    steps = []
    for node in nodes:
        dead_operands = [operand for operand in set(node.operands) if last_user[operand] is node]
        steps.append((node, dead_operands))
    return steps
