"""The pipeline, from a module to a program. Every stage is a module, and is kept to be looked at."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar

from tensorglass.codegen.assembly import Assembly
from tensorglass.codegen.backend import Backend
from tensorglass.codegen.cpu.backend import Cpu
from tensorglass.codegen.cuda.backend import Cuda
from tensorglass.importers.dialects import is_foreign
from tensorglass.importers.regions import Overview, Region, ResumePoint
from tensorglass.importers.walk import refuse_unknown
from tensorglass.infer.check import check, check_with_conditions
from tensorglass.infer.checker import requirements_of, with_requirements
from tensorglass.ir.caching import cached_property
from tensorglass.ir.errors import CompilerBug, Error
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Atom
from tensorglass.ir.specialisation import specialise, symbols_in
from tensorglass.ir.targets import Target
from tensorglass.ir.types import is_generic
from tensorglass.kernels.lower.launches import make_kernels
from tensorglass.kernels.schedule.schedules import KernelSchedule
from tensorglass.kernels.schedule.user_schedules import Schedule, as_schedules
from tensorglass.matching.rewriting import Step, rewrite
from tensorglass.matching.rules import Rule
from tensorglass.passes.cse import cse
from tensorglass.passes.fusion.outline import Decision, fuse
from tensorglass.passes.inline import inline
from tensorglass.passes.legalize import expand
from tensorglass.passes.licm import licm
from tensorglass.passes.merges import Merge
from tensorglass.passes.rewrite import permitted
from tensorglass.passes.rules.simplify import RULES
from tensorglass.passes.support import refuse_unrunnable
from tensorglass.primitives import OPS
from tensorglass.runtime import cache
from tensorglass.runtime.binding import bind_constants, with_donations
from tensorglass.runtime.devices import DEVICES, Device
from tensorglass.runtime.native import NativeProgram
from tensorglass.runtime.programs import GenericProgram, InterpretedProgram, Program, TypedProgram
from tensorglass.runtime.signature import Call, Signature
from tensorglass.runtime.staged import StagedProgram
from tensorglass.runtime.versions import VersionedProgram
from tensorglass.system.resources import available_cores

NATIVE_BACKENDS: Mapping[str, type[Backend]] = {"cpu": Cpu, "cuda": Cuda}
BACKENDS = (*NATIVE_BACKENDS, "interpreter")
STAGES = ("input", "checked", "inlined", "simplified", "fused", "kernels")
_MOST_THREADS = 1024

T = TypeVar("T")


def compile(
    module: Module,
    backend: str = "cpu",
    *,
    threads: int | None = None,
    bind: Mapping[str, Any] | None = None,
    rules: Iterable[Rule] = (),
    schedules: Mapping[str, Schedule | str] | None = None,
    fast_math: bool = False,
    donate: Iterable[str | int] = (),
) -> Program:
    """Make a module callable.

    `backend` is "cpu" or "cuda" for native code, or "interpreter" for NumPy on the graph as it was written.
    `threads` is by default the number of cores that the process may use, within its CPU quota.
    `bind` gives parameters
    values once and for all: they are copied, and the program no longer takes them. `rules` are
    applied before our own, and unsafe ones only with `fast_math`. `schedules` gives your own to
    some kernels, each named by itself or by a node in it. `donate` names inputs, or gives their
    positions, that the caller gives up: the program may overwrite them, and return them as results.
    """
    options: dict[str, Any] = {"threads": threads, "rules": permitted(rules, fast_math), "schedules": schedules}
    options["donate"] = (donate,) if isinstance(donate, str | int) else tuple(donate)
    return _compiled(module, backend, {**options, "bind": bind, "carried": {}})


def _compiled(module: Module, backend: str, options: Mapping[str, Any]) -> Program:
    compilation = Compilation(module, backend, **options)
    device = compilation.device if backend in NATIVE_BACKENDS else None
    program: Program = compilation.generic() if compilation.is_generic else compilation.program
    program = device.for_callers(program) if device else program
    # The caller may go on to change what it bound, so a pickle gets our copies.
    options = {
        **options,
        "bind": compilation.bind,
        "schedules": compilation.given_schedules,
        "rules": compilation.rules,
    }
    program._remake = partial(_compiled, module, backend, options)
    return program


class Pass(NamedTuple):
    """One that has run."""

    name: str
    before: Module
    after: Module
    rules: Sequence[Rule] = ()
    steps: Sequence[Step] = ()


def _stage(make: Callable[["Compilation"], T]) -> "cached_property[T]":
    """Made when it is first asked for. Whatever goes wrong that is not the user's doing is a bug here."""

    @wraps(make)
    def guarded(self: "Compilation") -> T:
        try:
            return make(self)
        except Error as error:
            if error.location:
                raise
            raise error.at(self.input.entry.location) from None
        except (CompilerBug, MemoryError):
            raise
        except RecursionError:
            raise Error("loops, branches or types are nested too deeply", self.input.entry.location) from None
        except Exception as error:
            raise CompilerBug(make.__name__, f"{type(error).__name__}: {error}") from error

    return cached_property(guarded)


class Compilation:
    def __init__(
        self,
        module: Module,
        backend: str = "cpu",
        *,
        threads: int | None = None,
        bind: Mapping[str, Any] | None = None,
        rules: Sequence[Rule] = (),
        schedules: Mapping[str, Schedule | str] | None = None,
        donate: Sequence[str | int] = (),
        target: Target | None = None,
        symbols: Sequence[Atom] | None = None,
        carried: dict[bytes, bytes] | None = None,
    ) -> None:
        """`symbols` are for a version or a region of a larger program. `carried` is as for `cache.Entry`."""
        if not isinstance(module, Module):
            raise Error(f"compile takes a module, not {type(module).__name__}; load and parse make one")
        if backend != "interpreter" and backend not in NATIVE_BACKENDS:
            raise Error(f"there is no back end {backend!r}; there are {', '.join(BACKENDS)}")
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MOST_THREADS):
            raise Error(f"threads must be a number from 1 to {_MOST_THREADS}, not {threads!r}")
        self.input, self.bind, self.rules, self.donate = module, bind or {}, rules, donate
        self.is_foreign, self._symbols, self._carried = is_foreign(module), symbols, carried
        self.given_schedules = as_schedules(schedules or {})
        self.backend_name, self.threads = backend, threads or available_cores()
        self.backend = NATIVE_BACKENDS.get(backend, Cpu)(self.threads, target)
        self.target = self.backend.target
        # The trace: what each stage decided.
        self.passes: list[Pass] = []
        self.rewrites: list[Step] = []
        self.merges: list[Merge] = []
        self.decisions: list[Decision] = []
        self.schedules: dict[str, KernelSchedule] = {}

    @cached_property
    def device(self) -> Device:
        return DEVICES[self.backend.device](self.threads)

    def _run(self, name: str, transform: Callable[[Module], Module], module: Module) -> Module:
        self.passes.append(Pass(name, module, after := transform(module)))
        return after

    def _rewrite(self, name: str, rules: Sequence[Rule], module: Module) -> Module:
        after, steps = rewrite(module, rules)
        self.rewrites += steps
        self.passes += [Pass(name, module, after, rules, steps)] if steps else []
        return after

    def _merged(self, node: Node, into: Node, reason: str) -> None:
        if node.name != into.name:
            self.merges.append(Merge(node.name, into.name, reason))

    @_stage
    def checked(self) -> Module:
        module, self._conditions = check_with_conditions(self.input)
        return module

    @property
    def outline(self) -> Module:
        """One whose entry has the types that a caller sees."""
        return self.input if self.is_foreign else self.checked

    @property
    def is_generic(self) -> bool:
        return any(is_generic(node.type) for node in self.outline.entry.parameters)

    def _with_bindings(self) -> Module:
        module = self.outline.pruned()
        module = module.with_weights_read() if self.is_foreign else module
        if self.is_generic:
            raise Error(f"@{module.entry_name} is generic, so its parameters need types here", module.entry.location)
        module = with_donations(module, self.donate) if self.donate else module
        if self.bind:
            module, self.bind = bind_constants(module, self.bind)
        return module

    @_stage
    def foreign(self) -> Module:
        """For a module of ONNX's or PyTorch's ops: as it is just before they are expanded."""
        module = self._with_bindings()
        if self.rules:
            module = self._rewrite("your rules", self.rules, check(module))
        refuse_unknown(module)
        return module

    @_stage
    def regions(self) -> tuple[ResumePoint, Region | None]:
        """Where the expansion of foreign ops starts, and the first region if that can be told without a call."""
        return (start := ResumePoint.start(self.foreign)), start.usual()

    def _lone_region(self) -> Module | None:
        region = None if self.signature.symbols else self.regions[1]
        return region.module if region and not region.question else None

    @_stage
    def bound(self) -> Module:
        module = (
            (self._lone_region() or Overview(self.foreign).expanded().module)
            if self.is_foreign
            else self._with_bindings()
        )
        if self.bind or self.is_foreign:
            module, self._conditions = check_with_conditions(module)
        reached = {node for function in module.functions.values() for node in function.nodes}
        self._conditions = [
            condition for condition in self._conditions if condition.node in reached or condition.node.op not in OPS
        ]
        module = expand(self._with_rules(module))  # so a rule may replace what could not be run
        if self.rules:  # and again where calls had hidden the pattern
            refuse_unrunnable(module)
            module = expand(self._with_rules(self._inline(module)))
        refuse_unrunnable(module)
        return module

    def _with_rules(self, module: Module) -> Module:
        if (rewritten := self._rewrite("your rules", self.rules, module)) is not module:
            module, conditions = check_with_conditions(rewritten)
            self._conditions += conditions
        return module

    def _inline(self, module: Module) -> Module:
        return self._run("inlining", partial(inline, merged=self._merged), module)

    @_stage
    def signature(self) -> Signature:
        if self.is_foreign:
            return Signature(self.foreign, requirements_of(self.foreign))
        return Signature(self.bound, self._conditions, self._symbols)

    @_stage
    def inlined(self) -> Module:
        module = self._inline(self.bound)
        # The nodes that ask for the conditions may go, so the module keeps them.
        return with_requirements(module, self._conditions)

    @_stage
    def simplified(self) -> Module:
        sharing = partial(self._run, "sharing", partial(cse, merged=self._merged))
        module = sharing(self._rewrite("simplification", RULES, sharing(self.inlined)))
        return self._run("hoisting", licm, self._run("adapting to the back end", self._adapt, module))

    def _adapt(self, module: Module) -> Module:
        module, steps = self.backend.adapt(module)
        self.rewrites += steps
        return module

    @_stage
    def fused(self) -> Module:
        module, self.decisions = fuse(self.simplified, self.backend.keeps_alone)
        self.passes.append(Pass("fusion", self.simplified, module))
        return module

    @_stage
    def kernels(self) -> Module:
        backend = self.backend
        module, self.schedules = make_kernels(self.fused, backend.schedule, self.given_schedules, backend.spreads)
        return module

    @_stage
    def assembly(self) -> Assembly[Any]:
        nodes = (node for function in self.kernels.functions.values() for node in function.nodes if self.is_foreign)
        symbols = [*self.signature.symbols, *(x for node in nodes for x in symbols_in(node.type))]
        return self.backend.assemble(self.kernels, list(dict.fromkeys(symbols)), self.schedules)

    @_stage
    def native(self) -> TypedProgram:
        device = self.device
        if self.is_foreign and self.signature.symbols and self._symbols is None:
            return VersionedProgram(self.signature, self._version)
        entry = self._cache_entry()
        if not (executable := entry and entry.read()):
            if self.is_foreign and not self._lone_region():
                return StagedProgram(self.signature, *self.regions, self._region)
            executable = self.assembly.executable(self.target)
            if entry and self.input.entry_name in executable.routines:  # or else the driver needs the graphs
                entry.write(executable)
        return NativeProgram(device.load(executable), self.signature, self.threads, copy.copy(self))

    def _cache_entry(self) -> cache.Entry | None:
        """Nothing tells whether rules, or a back end from outside this package, have changed."""
        is_ours = type(self.backend).__module__.startswith("tensorglass.")
        if self.rules or not is_ours or (self.is_foreign and self.signature.symbols):
            return None
        backend = self.backend_name, type(self.backend).__module__, type(self.backend).__qualname__
        options = backend, self.threads, self.target, self.given_schedules, self.signature.symbols
        return cache.Entry(self.signature.module, options, self._carried)

    @_stage
    def interpreted(self) -> TypedProgram:
        if self.is_foreign:
            return StagedProgram(self.signature, *self.regions, partial(self._region, backend="interpreter"))
        return InterpretedProgram(self.signature)

    @property
    def program(self) -> TypedProgram:
        return self.native if self.backend_name in NATIVE_BACKENDS else self.interpreted

    def generic(self) -> GenericProgram:
        options: dict[str, Any] = {"threads": self.threads, "rules": self.rules, "schedules": self.given_schedules}
        self.bind = copy.deepcopy(self.bind)
        options |= {"bind": self.bind, "donate": self.donate, "carried": self._carried}
        module = self.outline.with_weights_read()
        return GenericProgram(module, self.bind, lambda x: Compilation(x, self.backend_name, **options).program)

    def _part(
        self, module: Module, symbols: Sequence[Atom], schedules: Mapping[str, Schedule], backend: str | None = None
    ) -> "Compilation":
        options: dict[str, Any] = {
            "threads": self.threads,
            "rules": self.rules,
            "target": self.target,
            "carried": self._carried,
        }
        return Compilation(module, backend or self.backend_name, schedules=schedules, symbols=symbols, **options)

    def _version(self, fixed: Mapping[Atom, int]) -> TypedProgram:
        symbols = [symbol for symbol in self.signature.symbols if symbol not in fixed]
        return self._part(specialise(self.foreign, fixed), symbols, self.given_schedules).native

    def _region(self, region: Region, backend: str | None = None) -> "Compilation":
        """It gets the schedules for the nodes that it computes. Those that name no node go to the last region."""
        own, every = (
            {x.name for function in module.functions.values() for x in function.nodes if x.op != "parameter"}
            for module in (region.module, self.foreign)
        )
        given = ((name.removeprefix("%"), schedule) for name, schedule in self.given_schedules.items())
        schedules = {name: x for name, x in given if name in own or not (name in every or region.question)}
        return self._part(region.module, region.symbols, schedules, backend)

    def native_parts(self, call: Call) -> list[tuple[NativeProgram, Call]]:
        """The programs that a call runs, each with its own inputs: one for each region."""
        program, call = self.native.version(call) if isinstance(self.native, VersionedProgram) else (self.native, call)
        parts = (
            [(x.program, own) for x, own, _ in program.steps(call)]
            if isinstance(program, StagedProgram)
            else [(program, call)]
        )
        return [(part, own) for part, own in parts if isinstance(part, NativeProgram)]
