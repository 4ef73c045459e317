"""The dispatcher, which answers one question: what does this call run?

Most programs are one executable, which serves all sizes. What only a call can tell is compiled then, and logged:

1. An entry with open types or defaults has an `Instance` for each set of types, and of defaults that a call overrides.
2. A model whose shapes depend on data has a `CompiledRegion` between each two graph breaks. A region is valid only
   while its guards hold, so the regions of an instance form a tree that grows as calls take new paths.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from tensorglass.codegen.executables import Executable
from tensorglass.compiler import NATIVE_BACKENDS, Compilation, backend_for
from tensorglass.importers.assumptions import Guard, guard_test
from tensorglass.importers.context import IMPORT
from tensorglass.importers.dialects import is_foreign
from tensorglass.importers.regions import Region, ResumePoint
from tensorglass.infer.arguments import type_of
from tensorglass.infer.checker import requirements_of
from tensorglass.infer.shapes import Conditions
from tensorglass.ir.caching import cached_property
from tensorglass.ir.errors import Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Sizes
from tensorglass.ir.types import Type, is_generic
from tensorglass.ir.values import map_arrays
from tensorglass.passes.bind import bound_defaults, without_defaults
from tensorglass.runtime.cache import CacheEntry, UnitCache
from tensorglass.runtime.devices import DEVICES
from tensorglass.runtime.interpreted import InterpretedCode
from tensorglass.runtime.native import NativeCode
from tensorglass.runtime.signature import Call, Signature, by_name
from tensorglass.runtime.variants import Variant, VariantTable

Code = NativeCode | InterpretedCode
_LOG = logging.getLogger("tensorglass")
_MOST_NODES_KEPT = 1000
"""The later stages of a larger program take tens of megabytes. They are dropped, and made again if a view asks."""


class Execution(NamedTuple):
    """One piece of code that a call has run, with what it took and what it gave."""

    code: Code
    call: Call
    result: Any


_Run = Callable[[Code, Call], Execution]


@dataclass(eq=False)
class Instance(Variant):
    """The program at one set of parameter types, in which the defaults that are not overridden are constants."""

    compilation: Compilation
    signature: Signature
    code: Code | None = None
    """The code of the whole program, if it is one piece. Otherwise it runs as regions."""
    serves: Callable[[Sizes], bool] | None = None
    """For a model that has guards, whether `code` suits the sizes of a call. Any other call runs as regions."""

    @cached_property
    def start(self) -> ResumePoint:
        """Where the regions of a model begin."""
        with self.compilation.blaming(IMPORT):
            return ResumePoint.start(self.compilation.stage("bound"))

    def code_for(self, sizes: Sizes) -> Code | None:
        return self.code if self.serves is None or self.serves(sizes) else None


class _WholeModel(NamedTuple):
    """What the cache holds of a model without graph breaks. A hit spares even the import of its ops."""

    executable: Executable
    guards: Mapping[Guard, bool]


class CompiledRegion(Variant):
    """A region of a model and its code. It has none if it only asks for the value of an input."""

    def __init__(self, region: Region, code: Code | None) -> None:
        self.region, self.code = region, code
        self._guards_hold = guard_test(region.guards, region.symbols)
        self._conditions = Conditions(code.compilation.trace.conditions if code else ())
        self.sizes = lru_cache(64)(self._sizes)

    def _sizes(self, numbers: tuple[int, ...]) -> Sizes | None:
        """The value of each symbol, or None if a guard of the region fails for them."""
        sizes = dict(zip(self.region.symbols, numbers, strict=True))
        if not self._guards_hold(sizes):
            return None
        self._conditions.verify(sizes)
        return sizes


class Dispatcher:
    """Maps each call to its code. It compiles at once what needs no call, and the rest when a call first needs it."""

    def __init__(self, compilation: Compilation, carried: dict[bytes, bytes] | None = None) -> None:
        """`carried` holds the program's entries in the cache, which go with it when it is pickled."""
        self.compilation, self.options = compilation, compilation.options
        self.carried = {} if carried is None else carried
        is_native = self.options.backend in NATIVE_BACKENDS
        self.device = DEVICES[backend_for(self.options).device](self.options.threads) if is_native else None
        self._table = VariantTable()

        checked = compilation.stage("checked")
        entry = checked.entry
        self._open = {entry.names[node]: node for node in entry.parameters if is_generic(node.type)}
        self._defaults = frozenset(bound_defaults(checked).keys() - self.options.bind.keys())
        unbound = tuple(node for node in entry.parameters if entry.names[node] not in self.options.bind)
        self._names = [entry.names[node] for node in unbound]
        self._before_defaults = len(list(takewhile(lambda name: name not in self._defaults, self._names)))
        """How many inputs a call can give by position without overriding a default."""

        self.instance = None if self._open else self._plain_instance()
        """The one for calls that override no default, unless it depends on the types of the call."""
        self._only = None if self._defaults else self.instance
        self.entry = self._only.signature.entry if self._only else replace(entry, parameters=unbound)

    def call(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
        instance = self._only
        if not instance:
            instance, inputs, named = self._instance_for(inputs, named)
        call = instance.signature.call(inputs, named)
        if instance.signature.donated:
            return self._execute(instance, call, _run_donating)[-1].result
        if code := instance.code_for(call.sizes):
            return code.run(call)
        return self._execute(instance, call, _run)[-1].result

    def executions(self, inputs: Sequence[Any], named: Mapping[str, Any] | None = None) -> list[Execution]:
        """Make a call, and give all the code that ran, the last of which gave the result. Donated inputs stay whole."""
        instance, inputs, named = self._instance_for(inputs, named or {})
        call = instance.signature.call(inputs, named)
        return self._execute(instance, call, _run_on_copies if instance.signature.donated else _run)

    # Types and defaults

    def _plain_instance(self) -> Instance | None:
        """The instance for calls that override no default, or None if only other calls can work."""
        try:
            return self._instantiate(self.compilation)
        except Error:
            if not self._defaults:
                raise
        # A default may be a mere placeholder, such as a shape of zeros. Any other error is raised again here.
        self._instance_with({}, self._defaults)
        return None

    def _instance_for(
        self, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Instance, Sequence[Any], Mapping[str, Any]]:
        """The instance for a call, with the inputs by position and by name as its own signature takes them."""
        may_override = len(inputs) > self._before_defaults or not self._defaults.isdisjoint(named)
        if self.instance and not (self._defaults and may_override):
            return self.instance, inputs, named
        given = by_name(self.entry, inputs, named)
        values = {**self.options.bind, **given}
        types = {node: type_of(name, values[name], node.location) for name, node in self._open.items()}
        overridden = self._defaults.intersection([*self._names[: len(inputs)], *named])
        left_out = self._defaults - overridden
        taken = [given[name] for name in self._names if name not in left_out]
        return self._instance_with(types, overridden), taken, {}

    def _instance_with(self, types: Mapping[Node, Type], overridden: frozenset[str]) -> Instance:
        def compile() -> Instance:
            causes = [f"%{node.name} is {type}" for node, type in types.items()]
            causes += [f"%{name} is overridden" for name in sorted(overridden)]
            _log_late(self.compilation, " and ".join(causes))
            module = _with_parameter_types(self.compilation.stage("checked"), types)
            return self._instantiate(Compilation(without_defaults(module, overridden), self.options))

        return self._table.find((tuple(types.values()), overridden), lambda instance: True, compile)

    def _instantiate(self, compilation: Compilation) -> Instance:
        signature = signature_of(compilation)
        instance = Instance(compilation, signature)
        if is_foreign(signature.module):
            self._compile_model(instance)
        else:
            instance.code = self._load(compilation)
        return instance

    # Models

    def _compile_model(self, instance: Instance) -> None:
        """Compile a model for the usual outcome of each guard, as far as its first graph break."""
        compilation = instance.compilation
        entry = self._cache_entry(compilation.stage("bound"))
        if entry and (whole := entry.read()):
            assert self.device
            instance.code, guards = NativeCode(self.device.load(whole.executable), compilation), whole.guards
        else:
            with compilation.blaming(IMPORT):
                first = instance.start.speculate()
            if not first:
                return
            if first.graph_break:
                code = self._load(compilation.of_region(first)) if first.has_work else None
                self._table.add(instance, CompiledRegion(first, code))
                return
            branch = compilation.of_region(first)
            instance.code, guards = self._load(branch, is_cached=False), _with_conditions(first, branch)
            if entry and isinstance(instance.code, NativeCode) and instance.code.is_one_routine:
                entry.write(_WholeModel(instance.code.executable, guards))
        instance.serves = guard_test(guards, instance.signature.symbols) if guards else None

    def _execute(self, instance: Instance, call: Call, run: _Run) -> list[Execution]:
        if code := instance.code_for(call.sizes):
            return [run(code, call)]
        return list(self._run_regions(instance, call, run))

    def _run_regions(self, instance: Instance, call: Call, run: _Run) -> Iterator[Execution]:
        parameters = instance.compilation.stage("bound").entry.parameters
        values: dict[Node, Any] = dict(zip(parameters, call.arguments, strict=True))
        numbers = tuple(call.sizes[symbol] for symbol in instance.start.context.symbols)
        last: CompiledRegion | None = None
        answer = np.empty(0)
        for length in count(1):
            self._table.make_room_for(length)
            try:
                current = self._next_region(instance, last, answer, numbers)
                sizes = current.sizes(numbers)
            except Error as error:
                from_data = dict(zip(last.region.symbols_after(answer), numbers, strict=True)) if last else {}
                raise instance.signature.explained(error, call, from_data) from None
            assert sizes is not None
            region, result = current.region, ()
            if current.code:
                own_call = Call([values[node] for node in region.inputs], sizes)
                execution = run(current.code, own_call)
                result = execution.result
                yield execution
            if not region.graph_break:
                return
            values.update(zip(region.outputs, result, strict=True))
            answer = map_arrays(values[region.graph_break.node], np.asarray)  # it may be on a device
            numbers += region.sizes_in(answer)
            last = current

    def _next_region(
        self, instance: Instance, last: CompiledRegion | None, answer: Any, numbers: tuple[int, ...]
    ) -> CompiledRegion:
        """The region that follows `last`, whose graph break got this answer. `numbers` has the value of each symbol."""

        def compile() -> CompiledRegion:
            point = last.region.resume_with(answer) if last else instance.start
            hints = dict(zip(point.context.symbols, numbers, strict=True))
            region = point.advance(hints)
            if not region.has_work:
                return CompiledRegion(region, None)
            branch = instance.compilation.of_region(region)
            branch.stage("legal")
            Conditions(branch.trace.conditions).verify(hints)  # a bad call need not wait for code
            _log_late(instance.compilation, _cause_of(last, hints, usual=self._table.under(key)))
            return CompiledRegion(region, self._load(branch))

        key: Hashable = (last, last.region.resume_key(answer)) if last else instance
        return self._table.find(key, lambda region: region.sizes(numbers) is not None, compile)

    # Code

    def _load(self, compilation: Compilation, is_cached: bool = True) -> Code:
        """The code of a module of primitives. Unless it `is_cached`, the caller sees to the cache."""
        module = compilation.stage("legal")
        if not self.device:
            return InterpretedCode(compilation)
        entry = self._cache_entry(module, compilation) if is_cached else None
        executable = entry.read() if entry else None
        with compilation.blaming("codegen"):
            if not executable:
                is_large = sum(len(function.nodes) for function in module.functions.values()) > _MOST_NODES_KEPT
                working = compilation.copy() if is_large else compilation
                executable = working.assembly.executable(self.options.target, UnitCache())
                executable = replace(executable, growths=working.trace.growths)
                if module.entry_name not in executable.routines:
                    compilation = working  # the driver needs the graphs
                elif entry:
                    entry.write(executable)
                del working  # before the weights are packed, which is when memory peaks
            return NativeCode(self.device.load(executable), compilation)

    def _cache_entry(self, module: Module, compilation: Compilation | None = None) -> CacheEntry | None:
        key = (compilation or self.compilation).options.cache_key()
        # The cache knows when our own source has changed, but not when a back end from elsewhere has.
        is_ours = type(backend_for(self.options)).__module__.startswith("tensorglass.")
        return CacheEntry(module, key, self.carried) if key and is_ours and self.device else None


def _with_conditions(region: Region, compilation: Compilation) -> dict[Guard, bool]:
    """A region's guards, and its conditions as more of them. A call that fails one of those learns why as a region."""
    conditions = (Guard(each.low - each.high, is_equality=False) for each in compilation.trace.conditions)
    return {**dict.fromkeys(conditions, True), **region.guards}


def _log_late(compilation: Compilation, cause: str) -> None:
    _LOG.info("a call of @%s has to compile, since %s", compilation.input.entry_name, cause)


def _cause_of(last: CompiledRegion | None, hints: Sizes, usual: Sequence[CompiledRegion]) -> str:
    """Why a call needs a region that was not compiled before. `usual` has those that begin at the same point."""
    sizes = ", ".join(f"{symbol} = {value}" for symbol, value in hints.items())
    if last and not usual:
        assert last.region.resume_point
        return f"what %{last.region.resume_point.remaining[0].name} does depends on the values of its operands"
    return f"its ops depend on a comparison of sizes, with a new outcome for {sizes}"


def signature_of(compilation: Compilation) -> Signature:
    """What a caller must pass. For a model that can be told without importing its ops."""
    bound = compilation.stage("bound")
    if is_foreign(bound):
        return Signature(bound, requirements_of(bound))
    legal = compilation.stage("legal")
    return Signature(legal, compilation.trace.conditions)


def _run(code: Code, call: Call) -> Execution:
    return Execution(code, call, code.run(call))


def _run_donating(code: Code, call: Call) -> Execution:
    own_call = code.growing.enter(call)
    return Execution(code, own_call, code.growing.leave(code.run(own_call), own_call.sizes))


def _run_on_copies(code: Code, call: Call) -> Execution:
    """Run code that may overwrite its inputs, and keep a call that it can run again."""
    own_call = code.growing.enter(call.copy())
    return Execution(code, own_call, code.growing.leave(code.run(own_call.copy()), own_call.sizes))


def _with_parameter_types(module: Module, types: Mapping[Node, Type]) -> Module:
    entry = module.entry.mapped(lambda node: replace(node, type=types[node]) if node in types else node)
    return replace(module, functions={**module.functions, entry.name: entry})
