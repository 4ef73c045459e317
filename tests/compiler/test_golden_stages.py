"""The text of every stage, for a program from each front end. `pytest --update-golden` writes it again, for review."""

import re
from pathlib import Path

import pytest
from front_ends import PROGRAMS
from support import Compiled

from tensorglass.compiler import STAGES
from tensorglass.explore.stages import stage_text
from tensorglass.ir.targets import Target

GOLDEN = Path(__file__).parent / "golden"
TARGET = Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_text_of_each_stage(name, request):
    compilation = Compiled(PROGRAMS[name](), threads=2, target=TARGET)
    text = "".join(f"# The stage {stage}\n{stage_text(compilation, stage)}\n" for stage in STAGES)
    text = re.sub(r'source_file="[^"]*" source_line=\d+|torch_version = .*', "...", text)  # of this installation
    if request.config.getoption("update_golden"):
        (GOLDEN / f"{name}.txt").write_text(text)
    assert text == (GOLDEN / f"{name}.txt").read_text()
