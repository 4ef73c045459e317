"""A program of foreign ops. It is compiled a region at a time, and again where a call defies its assumptions."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from tensorglass.importers.regions import Region, ResumePoint
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Sizes
from tensorglass.ir.values import map_arrays
from tensorglass.runtime.programs import TypedProgram
from tensorglass.runtime.shapes import verify_conditions
from tensorglass.runtime.signature import Call, Signature
from tensorglass.system.forking import ForkSafeLock

_MOST_STAGES = 128


class Compiled(Protocol):
    @property
    def signature(self) -> Signature: ...

    @property
    def program(self) -> TypedProgram: ...


class Stage:
    """One region, compiled."""

    def __init__(self, region: Region, compiled: Compiled | None) -> None:
        """Nothing is `compiled` if the region only asks about an input."""
        self.region, self.compiled = region, compiled
        self.program = compiled.program if compiled else None
        self.sizes = lru_cache(64)(self._sizes)

    def _sizes(self, numbers: tuple[int, ...]) -> Sizes | None:
        """None if the region is not for these."""
        known = dict(zip(self.region.symbols, numbers, strict=True))
        if not self.region.suits(known):
            return None
        verify_conditions(self.compiled.signature.conditions if self.compiled else (), known)
        return known


class StagedProgram(TypedProgram):
    def __init__(
        self,
        signature: Signature,
        start: ResumePoint,
        first: Region | None,
        compile: Callable[[Region], Compiled],
    ) -> None:
        super().__init__(signature)
        self._start, self._compile = start, compile
        self._lock = ForkSafeLock()
        self._choices: defaultdict[Hashable, list[Stage]] = defaultdict(list)
        """For each stage and each kind of answer to its question, the stages that have followed."""
        self._recent: OrderedDict[Stage, Hashable] = OrderedDict()
        if first:
            self._add(None, first)

    def run(self, call: Call) -> Any:
        *_, (_, _, result) = self.steps(call)
        return result

    def steps(self, call: Call) -> Iterator[tuple[Stage, Call, Any]]:
        """Run it, and give each stage with what it took and what it gave."""
        values: dict[Node, Any] = dict(zip(self.entry.parameters, call.arguments, strict=True))
        numbers, path, answer = tuple(call.sizes[x] for x in self._start.context.symbols), list[Stage](), np.empty(0)
        while True:
            try:
                stage, known = self._next(path[-1] if path else None, answer, numbers)
            except Error as error:
                from_data = dict(zip(path[-1].region.symbols_after(answer), numbers, strict=True)) if path else {}
                raise self.signature.explained(error, call, from_data) from None
            path.append(stage)
            own = Call([values[node] for node in stage.region.inputs], known)
            yield stage, own, (result := stage.program.run(own) if stage.program else ())
            if not (question := stage.region.question):
                return self._remember(path)
            values.update(zip(stage.region.outputs, result, strict=True))
            answer = map_arrays(values[question.node], np.asarray)  # it may be on a device
            numbers += stage.region.sizes_in(answer)

    def _next(self, last: Stage | None, answer: Any, numbers: tuple[int, ...]) -> tuple[Stage, Sizes]:
        key = (last, last.region.kind_of(answer)) if last else None
        with self._lock:
            for stage in self._choices.get(key, ()):
                if (known := stage.sizes(numbers)) is not None:
                    return stage, known
            point = last.region.told(answer) if last else self._start
            stage = self._add(key, point.advance(dict(zip(point.context.symbols, numbers, strict=True))))
            known = stage.sizes(numbers)
            assert known is not None
            return stage, known

    def _add(self, key: Hashable, region: Region) -> Stage:
        has_work = bool(region.outputs) or not region.question
        stage = Stage(region, self._compile(region) if has_work else None)
        self._choices[key].append(stage)
        self._recent[stage] = key
        return stage

    def _remember(self, path: Sequence[Stage]) -> None:
        """The least recently used go, but never so many that one call would compile again each time."""
        with self._lock:
            for stage in filter(self._recent.__contains__, reversed(path)):
                self._recent.move_to_end(stage)
            while len(self._recent) > max(_MOST_STAGES, 2 * len(path)):
                stage, key = self._recent.popitem(last=False)
                self._choices[key].remove(stage)
                if not self._choices[key]:
                    del self._choices[key]
