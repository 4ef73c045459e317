"""The interestingness tests of `reduce`.

Each describes how a case fails, and two cases fail in the same way if their descriptions are equal.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.compiler import Compilation
from tensorglass.explore.reduce.cases import Reproducer
from tensorglass.explore.verification import bound_of, complaint_of, coverage_of, interpret
from tensorglass.ir.errors import CompilerBug, Error
from tensorglass.ir.values import map_arrays
from tensorglass.runtime.programs import compile
from tensorglass.system.processes import Death, death_by, isolated, kill_group

_PARTICULARS = re.compile(r"\[[^\]]*\]|\{[^}]*\}|%[\w.-]+|0x\w+|\d[\d,.]*")


def _generalised(message: str) -> str:
    """A message without the shapes, names and numbers that shrinking changes."""
    return _PARTICULARS.sub("…", message.strip())


@dataclass(frozen=True)
class OurFailure:
    """A test that compiles and runs a case in a forked process, and compares it with the interpreter."""

    backend: str
    options: Mapping[str, Any]

    def __call__(self, case: Reproducer, seconds: float) -> str | None:
        outcome = isolated(lambda: self._try(case), seconds)
        return f"it {outcome.how}" if isinstance(outcome, Death) else outcome

    def _try(self, case: Reproducer) -> str | None:
        os.environ["TENSORGLASS_CACHE_DIR"] = os.devnull  # nobody will want these again
        try:
            program = compile(case.module, self.backend, **self.options)
            actual = map_arrays(program(*case.arguments), np.asarray)
            expected = interpret(case.module, case.arguments)
        except Error as error:
            return f"it is refused: {_generalised(error.message)}"
        except CompilerBug as bug:
            return f"the pass '{bug.stage}' fails: {_generalised(bug.detail)}"
        except Exception as error:
            return f"{type(error).__name__}: {_generalised(str(error))}"
        if complaint_of(actual, expected, bound_of(Compilation(case.module))):
            return "its result differs from the interpreter's"
        coverage = coverage_of(expected)
        if not coverage.is_vacuous:
            return None
        if not coverage.values:
            return "it gives no values, so nothing can be compared"
        # The two are told apart so that shrinking keeps the op that makes a NaN, and does not just pass one in.
        if coverage_of(tuple(case.arguments)).not_finite:
            return "it gives no finite value, so nothing can be compared"
        return "it gives no finite value from finite inputs, so nothing can be compared"


@dataclass(frozen=True)
class CommandFailure:
    """A test that runs a user's command on a case. It fails by printing the pattern or, without one, by its status."""

    words: Sequence[str]
    """`{}` stands for the program and `{inputs}` for its inputs. Without a `{}`, the program comes last."""
    file_name: str
    pattern: re.Pattern[str] | None

    def __call__(self, case: Reproducer, seconds: float) -> str | None:
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, self.file_name)
            inputs = Path(folder, "inputs.npz")
            case.write(program, inputs)
            ended = _run(self._command_for(program, inputs), seconds)
        if ended is None:
            return "it does not end"

        status, output, errors = ended
        how = f"it {death_by(-status)}" if status < 0 else f"it exits with {status}"
        if self.pattern:
            is_printed = self.pattern.search(output + errors)
            return f"{how}, and prints {self.pattern.pattern}" if is_printed else None
        if status == 0:
            return None
        lines = errors.replace(folder, "").strip().splitlines()
        if status < 0 or not lines:
            return how
        message = next((line for line in lines if line.startswith("error:")), lines[-1])
        return f"{how}: {_generalised(message)}"

    def _command_for(self, program: Path, inputs: Path) -> list[str]:
        words = list(self.words)
        if not any("{}" in word for word in words):
            words.append("{}")
        return [word.replace("{}", str(program)).replace("{inputs}", str(inputs)) for word in words]


def _run(words: Sequence[str], seconds: float) -> tuple[int, str, str] | None:
    """Run a command, and return its status, output and errors, or None if it takes too long."""
    # Files stand in for pipes, which a process that the command has started might keep open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
            )
        except OSError as error:
            raise Error(f"cannot run {words[0]}: {error.strerror}") from None
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            kill_group(process.pid)
            process.wait()
        output.seek(0)
        errors.seek(0)
        return status, output.read().decode(errors="replace"), errors.read().decode(errors="replace")
