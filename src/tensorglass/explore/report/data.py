"""All that the report shows, as JSON. Stages repeat their texts, so each text is stored once and referred to."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from tensorglass.codegen.llvm.toolchain import assembly_text
from tensorglass.compiler import STAGES
from tensorglass.explore import profiles, samples
from tensorglass.explore.diff.fingerprints import Numbering
from tensorglass.explore.lineage import Lineage, Placement
from tensorglass.explore.scopes import Group, fold
from tensorglass.explore.stats.costs import callees_of
from tensorglass.explore.stats.memory import Timeline
from tensorglass.explore.stats.statistics import Survey
from tensorglass.formats.tg.spelling import attribute_texts
from tensorglass.ir.attributes import Verbatim
from tensorglass.ir.locations import printable
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.types import UNKNOWN
from tensorglass.matching.faults import shown
from tensorglass.passes.rewrite import typed_if_possible

_LONGEST_TEXT = 400
_MOST_QUOTED = 50_000
"""In nodes. A larger report would take too long to open if it also held each line of the input."""
_MOST_BUFFERS = 20_000
_NUMBERS_ONLY = ("levels", "lasting", "functions")


class Report:
    def __init__(
        self, module: Module, sizes: Mapping[str, int], threads: int | None, profile: bool, backend: str = "cpu"
    ) -> None:
        self.lineage, self.sizes, self.wants_profile = Lineage(module, threads, backend), sizes, profile
        self._texts = Numbering()
        self._types: dict[int, int] = {}

    def text(self, content: object) -> int:
        whole = str(content)
        return self._texts[printable(whole if len(whole) <= _LONGEST_TEXT else whole[:_LONGEST_TEXT] + "…")]

    def data(self) -> dict[str, Any]:
        lineage, module = self.lineage, self.lineage.module
        self.text("")
        survey = Survey(typed_if_possible(module), self.sizes)
        data: dict[str, Any] = {
            "name": module.name,
            "file": module.entry.location and module.entry.location.file,
            "obstacle": lineage.obstacle,
            "stats": asdict(survey.stats(12)),
            "stages": [self._stage("input", module)],
            "timelines": [self._timeline("as it was read", survey)],
        }
        if self.wants_profile or not lineage.obstacle:
            data |= self._compiled(data)
        return {**_printable(data), "texts": list(self._texts)}

    def _compiled(self, data: dict[str, Any]) -> dict[str, Any]:
        lineage, compilation = self.lineage, self.lineage.compilation
        stages = [self._stage(name, getattr(compilation, name).pruned()) for name in STAGES[1:]]
        survey = Survey(compilation.fused, self._sizes_of_inputs(), compilation.assembly, compilation.threads)
        placements = {placement: number for number, placement in enumerate(lineage.placements)}
        return {
            "stages": data["stages"] + stages,
            "timelines": [self._timeline("as tensorglass compiles it", survey), *data["timelines"]],
            "merges": [[self.text(x) for x in merge] for merge in dict.fromkeys(compilation.merges)],
            "rewrites": [
                [
                    *map(self.text, (x.rule.name, x.before.name, x.after.name, x.before.op, x.after.op)),
                    [self.text(y.name) for y in x.built],
                ]
                for x in compilation.rewrites
            ],
            "rules": {x.rule.name: [x.rule.label, str(x.rule.pattern)[:200]] for x in compilation.rewrites},
            "fusions": [self._fusion(placement, survey) for placement in placements],
            "kernels": self._kernels(),
            "profile": self._profile() if self.wants_profile else None,
        }

    def _sizes_of_inputs(self) -> dict[str, int]:
        return {str(x): self.sizes[str(x)] for x in self.lineage.compilation.signature.symbols if str(x) in self.sizes}

    # Graphs

    def _stage(self, name: str, module: Module) -> dict[str, Any]:
        functions = [module.entry, *(x for x in module.functions.values() if x is not module.entry)]
        numbers = {function: number for number, function in enumerate(functions)}
        quoted = self._lines(module) if name == "input" else []
        return {"name": name, "functions": [self._function(x, module, numbers, quoted) for x in functions]}

    def _lines(self, module: Module) -> list[str]:
        place, count = module.entry.location, sum(len(function.nodes) for function in module.functions.values())
        return place.source.split("\n") if place and count <= _MOST_QUOTED else []

    def _function(self, function: Function, module: Module, numbers: dict[Function, int], quoted: list[str]) -> Any:
        positions = {node: number for number, node in enumerate(function.nodes)}
        is_input = module is self.lineage.module
        names = self.lineage.names if is_input and not self.lineage.obstacle else {}

        def row(node: Node) -> list[Any]:
            name, source = node.name or function.names[node], self.lineage.source_of(node)
            line = node.location.line if node.location and is_input else 0
            entries = [self.text(name), self.text(node.op), self._type(node), [positions[x] for x in node.operands]]
            entries += [self.text(_settings(node)), self.text(source.without_column() if source else "")]
            entries += [[numbers[callee] for callee in callees_of(node, module)], self.text(names.get(node, name))]
            return entries + (
                [line, self.text(quoted[line - 1].strip() if 0 < line <= len(quoted) else "")] if line else []
            )

        def tree(group: Group, title: str) -> list[Any]:
            members = (
                tree(x, group.path_to(x) if title else x.title) if isinstance(x, Group) else positions[x]
                for x in group.members
            )
            caption = [self.text(title), self.text(", ".join(group.main_ops())), positions[group.landmark()]]
            return [*caption, *members]

        return [
            self.text(function.name),
            list(map(row, function.nodes)),
            positions[function.result],
            tree(fold(function), ""),
        ]

    def _type(self, node: Node) -> int:
        if id(node.type) not in self._types:
            self._types[id(node.type)] = self.text("" if node.type is UNKNOWN else node.type)
        return self._types[id(node.type)]

    # Kernels

    def _fusion(self, placement: Placement, survey: Survey) -> dict[str, Any]:
        refused = (x for x in placement.decisions if x.refusal is not None)
        return {
            "name": self.text(placement.fusion.name),
            "kernel": self.text(placement.kernel),
            "nodes": [self.text(x) for x in placement.names.values()],
            "renamed": [self.text(x) for x, before in placement.names.items() if x != before],
            "stored": [self.text(placement.names.get(x, x)) for x in sorted(placement.stored)],
            "flops": survey.costs.flops(placement.fusion),
            "bytes": survey.costs.bytes_moved(placement.fusion),
            "fused": sum(decision.refusal is None for decision in placement.decisions),
            "refused": [
                [
                    *map(self.text, (x.producer.name, x.consumer.name, x.refusal)),
                    2 * survey.ruler.bytes(x.producer.type),
                ]
                for x in refused
            ],
        }

    def _kernels(self) -> list[dict[str, Any]]:
        compilation = self.lineage.compilation
        code = _by_kernel(assembly_text(compilation.assembly.text, compilation.target).expandtabs())
        found = []
        for kernel, compiled in compilation.assembly.kernels.items():
            schedule, fused = compilation.schedules.get(kernel.name), compilation.fused.functions.get(kernel.name)
            nests = [("rows", schedule.rows)] if schedule and schedule.rows else []
            nests += [(f"nest {number}", x) for number, x in enumerate(schedule.nests if schedule else ())]
            record = {"name": kernel.name, "ops": profiles.main_ops(fused) if fused else []}
            record |= {"ops": [*record["ops"], f"(by {x})"]} if (x := compilation.assembly.library_for(kernel)) else {}
            record |= {"result": ", ".join(str(buffer.type) for buffer in kernel.outputs)}
            record |= {"loops": str(kernel).split("\n"), "assembly": code.get(compiled.name.partition(".")[0], [])}
            loops = [[[x.axis.name, str(x.axis.extent), x.mode] for x in nest.loops] for _, nest in nests]
            steps = [
                [title, list(map(str, nest.steps)), each] for (title, nest), each in zip(nests, loops, strict=True)
            ]
            found.append({**record, "schedule": steps})
        return found

    def _profile(self) -> dict[str, Any]:
        compilation = self.lineage.compilation
        entries = profiles.profile(compilation, samples.random_inputs(compilation.signature, self.sizes))
        roofline = compilation.device.limits()
        return {
            "threads": compilation.threads,
            "flops": roofline.flops,
            "bandwidth": roofline.bandwidths[-1][1],
            "kernels": {entry.kernel: [entry.calls, entry.seconds] for entry in entries},
        }

    def _timeline(self, title: str, survey: Survey) -> dict[str, Any]:
        def name_of(node: Node | None) -> int:
            return self.text(node.name if node else "")

        largest = sorted((x for x in survey.timeline.allocations if x.bytes), key=lambda x: -x.bytes)[:_MOST_BUFFERS]
        return {
            "title": title,
            "isExact": survey.is_exact,
            "levels": survey.timeline.levels(),
            "lasting": {role: _levels_of(role, survey.timeline) for role in ("input", "constant", "output")},
            "steps": list(map(name_of, survey.timeline.steps)),
            "buffers": [
                [
                    name_of(x.node),
                    self.text(x.type or ""),
                    x.bytes,
                    x.first,
                    x.last,
                    self.text(x.role),
                    self.text((x.node and survey.source_of(x.node)) or ""),
                ]
                for x in largest
            ],
        }


def _levels_of(role: str, timeline: Timeline) -> list[int]:
    return replace(timeline, allocations=[x for x in timeline.allocations if x.role == role]).levels()


def _settings(node: Node) -> str:
    if node.op in ("constant", "literal"):
        return (
            shown(Node(node.op, (), {"value": node.attributes["value"]}))
            .partition(" = ")[2]
            .removeprefix("constant(")
            .removesuffix(")")
        )
    if node.op == "parameter":
        return str(node.attributes["number"])
    kept = {
        k: v
        for k, v in node.attributes.items()
        if k == "custom_call_target" or not (isinstance(v, Verbatim) or k == "nests")
    }
    return ", ".join(attribute_texts(kept))


def _by_kernel(assembly: str) -> dict[str, list[str]]:
    """The functions of the kernel number n all have names that start with `kn.`, or in PTX with `kn_`."""
    found: dict[str, list[str]] = {}
    current: list[str] = []
    for line in assembly.split("\n"):
        if label := re.match(r'\.visible \.entry (k\d+)_|"?(?:\.?L?_?(k\d+)\.|[A-Za-z_])[^\s]*:', line):
            current = found.setdefault(number, []) if (number := label[1] or label[2]) else []
        elif line.startswith(".Lfunc_end") or "// -- End function" in line:
            current = []
        if line.strip() and not line.lstrip().startswith((".cfi", ".p2align", "#", "//")):
            current.append(line.replace("        ", "  ", 1))
    return found


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): part if key in _NUMBERS_ONLY else _printable(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value
