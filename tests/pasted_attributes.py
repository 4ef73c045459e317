"""Pastes each attribute of each dump into a pattern. Run it on folders of dumps: `python pasted_attributes.py DIR`."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import tensorglass as tg
from tensorglass.formats.files import NotAProgram, modules_in, read_text

_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|/\*.*?\*/|[^"{}()\[\],\n/]+|.', re.DOTALL)
_OTHERS_TRIED = 8


def attributes_of(node, lines):
    """The text of each, cut from the dump by counting brackets, and so with no help from the reader."""
    text = "\n".join(lines[node.location.line - 1 : node.location.line + 20])[node.location.column - 1 :]
    parts, depth = [""], 0
    for piece in (found[0] for found in _PIECE.finditer(text)):
        depth += (piece in "{([") - (piece in "})]")
        if depth < 0 or (depth == 0 and piece == "\n" and parts[-1].strip()):
            break
        if depth == 0 and piece == ",":
            parts.append("")
        else:
            parts[-1] += piece
    pairs = (re.sub(r"\s//[^\"]*$", "", part).strip().partition("=") for part in parts[1:])
    return {name.strip(): value.strip() for name, _, value in pairs}


def examples_in(text):
    """For each op and name of an attribute: a node for each of its spellings."""
    examples, lines = defaultdict(dict), text.split("\n")
    modules = [found.module for found in modules_in(text, "dump") if isinstance(found.module, tg.Module)]
    for node in (node for module in modules for function in module.functions.values() for node in function.nodes):
        for name, value in attributes_of(node, lines).items():
            examples[node.op, name].setdefault(value, node)
    return examples


def faults_in(examples):
    """Each must match its own node, and not those whose values are nearest to it in alphabetical order."""
    for (op, name), nodes in examples.items():
        values = sorted(nodes)
        for position, value in enumerate(values):
            neighbours = values[max(0, position - _OTHERS_TRIED // 2) : position + _OTHERS_TRIED // 2 + 1]
            for text in f"{op}({name}={value})", f"_({name}={value})":
                try:
                    pattern = tg.patterns.parse(text)
                except tg.Error as error:
                    yield f"{text} is refused: {error.message}"
                    continue
                if tg.patterns.parse(str(pattern)) != pattern:
                    yield f"{text} does not parse back"
                for other in neighbours:
                    matches = bool(tg.match(pattern, nodes[other]))
                    if matches != (_plain(other) == _plain(value)) and not (matches and _has_more(other, value)):
                        yield f"{text} {'matches' if matches else 'misses'} {other}"


def _plain(value):
    return re.sub(r'("(?:[^"\\]|\\.)*")|[\s%]', r"\1", value)


def _has_more(other, value):
    """A record whose entries are apart by commas is a pattern already, and matches one that has further entries."""
    entry = r'\w+=(?:"(?:[^"\\]|\\.)*"|\w+)'
    is_record = re.fullmatch(rf"\{{{entry}(?:,\s*{entry})*\}}", value)
    return is_record and set(re.findall(entry, value)) < set(re.findall(entry, other))


if __name__ == "__main__":
    count, faults = 0, []
    for path in sorted(path for folder in sys.argv[1:] for path in Path(folder).rglob("*") if path.is_file()):
        try:
            examples = examples_in(read_text(path))
        except NotAProgram:
            continue
        count += sum(map(len, examples.values()))
        faults += [f"{path.name}: {fault}" for fault in faults_in(examples)]
    print(*faults, f"{len(faults)} faults in {count} attributes", sep="\n")
    sys.exit(bool(faults))
