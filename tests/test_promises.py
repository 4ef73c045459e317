"""What a release has promised keeps working. Nothing in `promises/` may be changed or removed, only added to."""

import re

import numpy as np
import public_interface
import pytest
from support import STORED, assert_close

import tensorglass as tg
from tensorglass.formats.tg.syntax import VERSION


@pytest.mark.filterwarnings("ignore:os.fork")
def test_the_public_names_signatures_commands_flags_and_json_keys():
    promised, current = set(public_interface.PROMISED.read_text().splitlines()), public_interface.everything()
    without_defaults = {re.sub(r"=.*\)$", ")", line) for line in current}  # an argument may become optional
    assert sorted(promised - current - without_defaults) == [], "these were promised"
    assert sorted(current - promised) == [], "to promise these for good, run tests/public_interface.py"


def test_each_version_of_the_format_has_stored_files():
    assert {path.parent.name for path in STORED} == {f"version_{number + 1}" for number in range(VERSION)}


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_stored_files_open_whole_and_run(path):
    module = tg.load(path)
    assert tg.parse(module.text(constants=True)) == module
    with np.load(path.with_suffix(".npz")) as expected:
        assert_close(tg.compile(module)(), list(expected.values()))
