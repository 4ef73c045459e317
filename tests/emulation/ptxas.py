"""NVIDIA's assembler, as the judge of our PTX."""

import os
import shutil
import subprocess

PATH = shutil.which("ptxas")


def assemble(compilation):
    """Where it is on the PATH. Returns what it says of each kernel's registers and stack."""
    ptx, reports = compilation.assembly.code(compilation.options.target)[0], []
    for gpu in ("sm_80", "sm_90") if PATH else ():
        done = subprocess.run([PATH, "-v", f"-arch={gpu}", "-o", os.devnull, "-"], input=ptx, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        reports.append(done.stderr.decode())
    return "".join(reports)
