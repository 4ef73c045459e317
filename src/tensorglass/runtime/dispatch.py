"""The dispatcher, which answers one question: what does this call run?

Most programs are one executable. Others are compiled as calls arrive, at up to three levels:

1. An entry with open types or defaults has an `Instance` for each set of types, and of defaults that a call overrides.
2. An imported model with symbolic sizes has a `Version` for some fixed sizes, and one for any.
3. A model whose shapes depend on data has a `CompiledRegion` between each two graph breaks. A region is valid only
   while its guards hold, so the regions of a version form a tree that grows as calls take new paths.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from tensorglass.compiler import NATIVE_BACKENDS, Compilation, backend_for
from tensorglass.importers.assumptions import guard_test
from tensorglass.importers.context import IMPORT
from tensorglass.importers.dialects import is_foreign
from tensorglass.importers.regions import Region, ResumePoint
from tensorglass.infer.arguments import type_of
from tensorglass.infer.checker import requirements_of
from tensorglass.infer.shapes import Conditions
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
from tensorglass.runtime.specialization import FixedSizes, SizePolicy, nothing_fixed
from tensorglass.runtime.variants import Variant, VariantTable

Code = NativeCode | InterpretedCode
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
    only: Version | None = None
    """The version that serves every call, unless sizes are specialised."""
    policy: SizePolicy = field(default_factory=SizePolicy)


@dataclass(eq=False)
class Version(Variant):
    """The program with some of its sizes fixed. It is either one piece of `code`, or regions from a `start`."""

    compilation: Compilation
    fixed: FixedSizes
    code: Code | None = None
    start: ResumePoint | None = None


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
        if instance.only and instance.only.code:
            return instance.only.code.run(call)
        return self._execute(instance, call, _run)[-1].result

    def executions(self, inputs: Sequence[Any], named: Mapping[str, Any] | None = None) -> list[Execution]:
        """Make a call, and give all the code that ran, the last of which gave the result. Donated inputs stay whole."""
        instance, inputs, named = self._instance_for(inputs, named or {})
        call = instance.signature.call(inputs, named)
        return self._execute(instance, call, _run_on_copies if instance.signature.donated else _run)

    def code_at(self, sizes: Sizes) -> Code | None:
        """The code of the version for just these sizes, unless the types or the data of a call decide that too."""
        if not self.instance:
            return None
        exact = tuple(sizes[symbol] for symbol in self.instance.signature.symbols)
        compiled = (version for version in self._table.under(self.instance) if version.fixed == exact)
        # A question is no call, so a version that is compiled for it is not kept.
        version = self.instance.only or next(compiled, None) or self._compile_version(self.instance, exact)
        return version.code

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
            module = _with_parameter_types(self.compilation.stage("checked"), types)
            return self._instantiate(Compilation(without_defaults(module, overridden), self.options))

        return self._table.find((tuple(types.values()), overridden), lambda instance: True, compile)

    def _instantiate(self, compilation: Compilation) -> Instance:
        signature = signature_of(compilation)
        instance = Instance(compilation, signature)
        if not is_foreign(signature.module):
            instance.only = Version(compilation, (), self._load(compilation))
        elif not (signature.symbols and self.device):  # the interpreter gains nothing from fixed sizes
            instance.only = self._compile_version(instance, nothing_fixed(len(signature.symbols)))
        return instance

    # Sizes

    def _execute(self, instance: Instance, call: Call, run: _Run) -> list[Execution]:
        version = instance.only or self._version_for(instance, call.sizes)
        try:
            return list(self._run_version(instance, version, call, run))
        except Error as error:
            if version.code or all(size is None for size in version.fixed):
                raise
            failure = error
        # The general version can say which sizes are to blame.
        general = self._version(instance, nothing_fixed(len(version.fixed)))
        executions = list(self._run_version(instance, general, call, run))
        if run is _run_donating:  # the first attempt may have overwritten an input
            raise failure
        return executions

    def _version_for(self, instance: Instance, sizes: Sizes) -> Version:
        exact = tuple(sizes[symbol] for symbol in instance.signature.symbols)
        fixed = instance.policy.choose(exact, [version.fixed for version in self._table.under(instance)])
        general = nothing_fixed(len(exact))
        try:
            return self._version(instance, fixed)
        except Error:
            if fixed == general:
                raise
        return self._version(instance, general)

    def _version(self, instance: Instance, fixed: FixedSizes) -> Version:
        return self._table.find(
            instance, lambda version: version.fixed == fixed, lambda: self._compile_version(instance, fixed)
        )

    def _compile_version(self, instance: Instance, fixed: FixedSizes) -> Version:
        pairs = zip(instance.signature.symbols, fixed, strict=True)
        compilation = instance.compilation.specialised({symbol: size for symbol, size in pairs if size is not None})
        model, is_static = compilation.stage("bound"), None not in fixed

        # Keyed on the model's own ops, a hit spares even their import.
        entry = self._cache_entry(model) if is_static else None
        if entry and (executable := entry.read()):
            assert self.device
            return Version(compilation, fixed, NativeCode(self.device.load(executable), compilation))

        with compilation.blaming(IMPORT):
            start = ResumePoint.start(model)
            first = start.speculate()
        if is_static and first and not first.graph_break:
            return Version(compilation, fixed, self._load(compilation.of_region(first), entry))
        version = Version(compilation, fixed, start=start)
        if first:
            self._table.add(version, self._compile_region(version, first))
        return version

    # Regions

    def _run_version(self, instance: Instance, version: Version, call: Call, run: _Run) -> Iterator[Execution]:
        if version.code:
            yield run(version.code, call)
            return
        assert version.start
        parameters = version.compilation.stage("bound").entry.parameters
        values: dict[Node, Any] = dict(zip(parameters, call.arguments, strict=True))
        numbers = tuple(call.sizes[symbol] for symbol in version.start.context.symbols)
        last: CompiledRegion | None = None
        answer = np.empty(0)
        for length in count(1):
            self._table.make_room_for(length)
            try:
                current = self._next_region(version, last, answer, numbers)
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
        self, version: Version, last: CompiledRegion | None, answer: Any, numbers: tuple[int, ...]
    ) -> CompiledRegion:
        """The region that follows `last`, whose graph break got this answer. `numbers` has the value of each symbol."""

        def compile() -> CompiledRegion:
            point = last.region.resume_with(answer) if last else version.start
            assert point
            hints = dict(zip(point.context.symbols, numbers, strict=True))
            return self._compile_region(version, point.advance(hints))

        key: Hashable = (last, last.region.resume_key(answer)) if last else version
        return self._table.find(key, lambda region: region.sizes(numbers) is not None, compile)

    def _compile_region(self, version: Version, region: Region) -> CompiledRegion:
        return CompiledRegion(region, self._load(version.compilation.of_region(region)) if region.has_work else None)

    # Code

    def _load(self, compilation: Compilation, missed: CacheEntry | None = None) -> Code:
        """The code of a module of primitives. `missed` is its entry in the cache, if that is known to be empty."""
        module = compilation.stage("legal")
        if not self.device:
            return InterpretedCode(compilation)
        entry = missed or self._cache_entry(module, compilation)
        executable = entry.read() if entry and not missed else None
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
            return NativeCode(self.device.load(executable), compilation)

    def _cache_entry(self, module: Module, compilation: Compilation | None = None) -> CacheEntry | None:
        key = (compilation or self.compilation).options.cache_key()
        # The cache knows when our own source has changed, but not when a back end from elsewhere has.
        is_ours = type(backend_for(self.options)).__module__.startswith("tensorglass.")
        return CacheEntry(module, key, self.carried) if key and is_ours and self.device else None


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
