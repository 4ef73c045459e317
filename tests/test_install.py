"""Installing it as a user would, and starting it."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from lowest.pins import lower_bounds
from packaging.version import Version
from support import EXAMPLES

from tensorglass.importers.dialects import OPTIONAL_PACKAGES

ROOT = EXAMPLES.parent


def imported_by(code):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], capture_output=True, text=True, check=True
    )
    return {name.partition(".")[0] for name in done.stdout.splitlines()[-1].split()}


def test_importing_it_imports_no_extra():
    assert not imported_by("import tensorglass") & {"cupy", "jax", "jaxlib", "onnx", "torch", "pygraphviz"}


def test_the_help_imports_nothing_that_is_slow():
    code = "from tensorglass_command import main; main(['--help'], standalone_mode=False)"
    assert not imported_by(code) & {"tensorglass", "numpy", "llvmlite", "rich"}


def test_the_versions_that_are_refused_follow_the_declared_ranges():
    bounds = lower_bounds()
    for name, (_, oldest) in OPTIONAL_PACKAGES.items():
        if name == "torch":
            assert Version(oldest) <= Version(bounds[name])
        else:
            assert oldest == bounds[name]


@pytest.mark.parametrize(
    ("name", "version", "code", "expected"),
    [
        ("jaxlib", "0.4.38", "tg.parse('module @m {}')", "jaxlib 0.4.38 is too old: reading StableHLO needs 0.5.3"),
        ("onnx", "1.9.0", "import tensorglass.onnx_backend", "onnx 1.9.0 is too old"),
        ("torch", "2.4.1+cpu", "tg.load(type('ExportedProgram', (), {})())", "torch 2.4.1+cpu is too old"),
        ("jaxlib", "0.10.0", "tg.parse('module @m {}')", "installed but cannot be imported: No module named 'absent'"),
    ],
)
def test_an_extra_that_is_too_old_or_broken_is_not_called_missing(name, version, code, expected, tmp_path):
    (tmp_path / f"{name}.py").write_text("import absent")
    metadata = tmp_path / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    script = f"import tensorglass as tg\ntry: {code}\nexcept tg.Error as error: print(error)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert expected in done.stdout, done.stderr


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_works_without_a_c_compiler(source, tmp_path):
    """It is of the last commit."""
    package, folder = f"git+{ROOT.as_uri()}", tmp_path / "venv"
    if source == "wheel":
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, package], check=True
        )
        (package,) = tmp_path.glob("*.whl")
    venv.create(folder, with_pip=True)
    (folder / "bin" / "git").symlink_to(shutil.which("git"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": str(folder / "bin")
    }

    def output_of(*words):
        return subprocess.run(
            words, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    output_of("pip", "install", "--quiet", package)
    program = EXAMPLES / "layer.tg"
    assert "verified" in output_of("tensorglass", "run", program, "--verify", "--threads", "2")
    assert "<svg" in output_of("tensorglass", "draw", program, "-o", "out.svg") + (tmp_path / "out.svg").read_text()
    assert "<script>" in output_of("tensorglass", "report", program, "--profile", "-o", "-")
    assert ".entry" in output_of("tensorglass", "show", program, "--backend", "cuda", "--format", "asm")
