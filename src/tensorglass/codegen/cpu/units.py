"""Compilation units: a large program as several LLVM modules, which are compiled at once and cached one by one.

One unit has the routines, with the kernels that they inline. Every other kernel is named after a hash of its code, so
kernels that differ only in names become one function, and their unit has the same text in any program.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

from xxhash import xxh3_128

from tensorglass.codegen.assembly import KernelCode, module_text
from tensorglass.codegen.executables import ObjectCache
from tensorglass.codegen.llvm.toolchain import object_files
from tensorglass.ir.targets import Target

_FEWEST_TO_SPLIT, _LEAST_TO_SPLIT = 4, 100_000
"""In kernels, and in their characters. LLVM takes milliseconds to start on a module, which a small program feels."""
_LONGEST_SHORT_KERNEL = 8_000
"""In characters. For the same reason, kernels up to this length share a few units."""
_SHORT_UNITS, _LONG_UNITS = 3, 32
"""Kernels share units beyond this, since each loaded object file takes some of the process's limited mappings."""
_NAME_HINT = re.compile(r"(?<=[%\n])\w+(?=\.\d)")
"""The part of a register's or a label's name that is only there for readers. The number after it is unique."""
_LAUNCHED_KERNEL = re.compile(r"(?<=\(ptr @)k\d+\.\w*")


@dataclass
class _ExportedKernel:
    """The code of a kernel under a name that depends on nothing but that code, and that other units can refer to."""

    name: str
    functions: list[str]
    declarations: set[str]
    unit: tuple[bool, int]
    """Whether the kernel is short, and which of the units for its kind it is in."""


def split_into_units(kernels: Collection[KernelCode], routines: Sequence[str], inlined: Container[str]) -> list[str]:
    """The modules of LLVM IR that make up a program. `routines` has all its definitions other than the kernels."""
    separable = [code for code in kernels if code.name not in inlined]
    length = sum(len(function) for code in separable for function in code.functions)
    if len(separable) < _FEWEST_TO_SPLIT or length < _LEAST_TO_SPLIT:
        return [module_text(kernels, routines)]
    exported = {code.name: _exported(code) for code in separable}
    distinct = {code.name: code for code in exported.values()}
    groups = defaultdict(list)
    for name in sorted(distinct):
        groups[distinct[name].unit].append(distinct[name])

    def exported_name(launched: re.Match[str]) -> str:
        name = launched[0]
        return exported[name].name if name in exported else name

    linked_routines = _LAUNCHED_KERNEL.sub(exported_name, "\n\n".join(routines))
    imports = [f"declare i1 @{name}(ptr, ptr) nounwind" for name in distinct]
    main_unit = module_text([code for code in kernels if code.name in inlined], [linked_routines, *imports])
    return [main_unit, *(module_text(group, ["declare i1 @poll(ptr)"]) for group in groups.values())]


def _exported(code: KernelCode) -> _ExportedKernel:
    text = _NAME_HINT.sub("n", "\n\n".join(code.functions))
    pieces = text.split(f"@{code.name}")
    digest = xxh3_128("@kernel".join(pieces).encode())
    name = f"kernel.{digest.hexdigest()}"
    renamed = f"@{name}".join(pieces).replace(f"define internal i1 @{name}(", f"define i1 @{name}(")
    is_short = len(renamed) <= _LONGEST_SHORT_KERNEL
    # The hash also chooses the unit, so that a change to one kernel moves no other.
    number = digest.intdigest() % (_SHORT_UNITS if is_short else _LONG_UNITS)
    return _ExportedKernel(name, [renamed], code.declarations, (is_short, number))


def compile_units(units: Sequence[str], target: Target, threads: int, cache: ObjectCache | None) -> list[bytes]:
    """The object file of each unit, from the cache if it is there."""
    if cache is None or len(units) == 1:  # the cache of whole programs does as much for a single unit
        return object_files(units, target, threads)
    objects = {unit: code for unit in units if (code := cache.read(unit, target))}
    missing = [unit for unit in units if unit not in objects]
    compiled = dict(zip(missing, object_files(missing, target, threads), strict=True))
    cache.write(compiled, target)
    objects.update(compiled)
    return [objects[unit] for unit in units]
