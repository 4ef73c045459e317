"""The ways in which a program can fail, for `reduce`. Two fail alike if their descriptions are equal."""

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
from tensorglass.explore.reduce.cases import Case
from tensorglass.explore.verification import bound_of, complaint_of, coverage_of, interpret
from tensorglass.ir.errors import CompilerBug, Error
from tensorglass.ir.values import map_arrays
from tensorglass.runtime.programs import compile
from tensorglass.system.processes import Death, death_by, isolated, kill_group

_PARTICULARS = re.compile(r"\[[^\]]*\]|\{[^}]*\}|%[\w.-]+|0x\w+|\d[\d,.]*")


def _in_general(message: str) -> str:
    """Without the shapes, names and numbers that shrinking changes."""
    return _PARTICULARS.sub("…", message.strip())


@dataclass(frozen=True)
class OurFailure:
    backend: str
    options: Mapping[str, Any]

    def __call__(self, case: Case, seconds: float) -> str | None:
        outcome = isolated(lambda: self._try(case), seconds)
        return f"it {outcome.how}" if isinstance(outcome, Death) else outcome

    def _try(self, case: Case) -> str | None:
        os.environ["TENSORGLASS_CACHE_DIR"] = os.devnull  # nobody will want these again
        try:
            program = compile(case.module, self.backend, **self.options)
            actual = map_arrays(program(*case.arguments), np.asarray)
            expected = interpret(case.module, case.arguments)
        except Error as error:
            return f"it is refused: {_in_general(error.message)}"
        except CompilerBug as bug:
            return f"the pass '{bug.stage}' fails: {_in_general(bug.detail)}"
        except Exception as error:
            return f"{type(error).__name__}: {_in_general(str(error))}"
        is_wrong = complaint_of(actual, expected, bound_of(Compilation(case.module)))
        if is_wrong:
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
    words: Sequence[str]
    """`{}` stands for the program and `{inputs}` for its inputs. Without a `{}`, the program comes last."""
    file_name: str
    pattern: re.Pattern[str] | None

    def __call__(self, case: Case, seconds: float) -> str | None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, self.file_name)
            case.write(path, inputs := Path(folder, "inputs.npz"))
            words = self.words if any("{}" in word for word in self.words) else [*self.words, "{}"]
            ended = _run([x.replace("{}", str(path)).replace("{inputs}", str(inputs)) for x in words], seconds)
        if ended is None:
            return "it does not end"
        status, output, errors = ended
        how = f"it {death_by(-status)}" if status < 0 else f"it exits with {status}"
        if self.pattern:
            return f"{how}, and prints {self.pattern.pattern}" if self.pattern.search(output + errors) else None
        lines = errors.replace(folder, "").strip().splitlines()
        said = next((x for x in lines if x.startswith("error:")), lines[-1]) if lines and status > 0 else ""
        return how + f": {_in_general(said)}" * bool(said) if status else None


def _run(words: Sequence[str], seconds: float) -> tuple[int, str, str] | None:
    """Its output goes to files, since something that it has started may keep a pipe open."""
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
        output.seek(0), errors.seek(0)
        return status, output.read().decode(errors="replace"), errors.read().decode(errors="replace")
