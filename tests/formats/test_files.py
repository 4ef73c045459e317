"""Files as people have them: in logs, several to a file, compressed, cut short, or in StableHLO."""

import gzip
import json
import lzma
import sys

import jax
import pytest
from click.testing import CliRunner
from support import SEVERAL, assert_close, dump, normal

import tensorglass as tg
from tensorglass.cli import console
from tensorglass.formats.files import modules_in
from tensorglass_command import main

CLEAN = dump("one")
SAVED = {
    "gzip": gzip.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "windows": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "windows and gzip": gzip.compress(("\ufeff" + CLEAN.replace("\n", "\r\n")).encode()),
    "log": f"Compiling the HloModule now {{\nI0101 12:00:01.5 cc:9] dump: {CLEAN}\nI0101 done }} in 3 s\n".encode(),
    "prefixed log": "".join(f"I0101 12:00:{n:02}.5 cc:{n}] {x}\n" for n, x in enumerate(CLEAN.split("\n"))).encode(),
    "markdown": f"It fails on this:\n```\n{CLEAN}```\nAny idea?".encode(),
    "test source": f'TEST_F(A, B) {{\n  const char* text = R"(\n{CLEAN})";\n  Run(text);\n}}\n'.encode(),
}


@pytest.mark.parametrize("kind", SAVED)
def test_every_way_of_saving_gives_the_same_module(kind, tmp_path):
    (path := tmp_path / "dump").write_bytes(SAVED[kind])
    assert tg.load(path) == tg.parse(CLEAN)


def test_an_error_in_a_log_has_the_line_of_the_log():
    with pytest.raises(tg.Error, match=r"<text>:13:29: %z is not defined"):
        tg.parse("first\nsecond\nthird\n" + CLEAN.replace("call(%x)", "call( %z)"))


@pytest.mark.parametrize(("choice", "op"), [("one", "abs"), (1, "negate"), (2, "floor")])
def test_one_of_several_modules_is_chosen(choice, op):
    assert tg.parse(SEVERAL, module=choice).functions["inner"].result.op == op


@pytest.mark.parametrize(
    ("choice", "cause"),
    [(None, "there are 3 modules"), ("two", "2 modules are named two"), (3, "no module 3"), ("six", "no module six")],
)
def test_a_choice_that_is_not_clear_lists_the_modules(choice, cause):
    with pytest.raises(tg.Error, match=cause) as caught:
        tg.parse(SEVERAL, module=choice)
    assert "0 (one), 1 (two), 2 (two)" in str(caught.value)


def test_a_broken_module_does_not_hide_the_others():
    text = CLEAN[:-40] + "\n" + dump("two")
    assert tg.parse(text, module="two") == tg.parse(dump("two"))
    result = CliRunner().invoke(main, ["check", "-", "--json"], input=text)
    assert [(x["module"], x["ok"]) for x in json.loads(result.stdout)] == [(0, False), (1, True)]
    assert result.exit_code == 2


def test_commands_take_a_module():
    result = CliRunner().invoke(main, ["show", "-", "--module", "2", "--format", "hlo"], input=SEVERAL)
    assert "floor" in result.stdout and "negate" not in result.stdout


def test_a_dump_that_is_cut_anywhere_says_where_it_ends():
    whole = CLEAN.replace("(f32[2]{0})->", "(f32[2]{0}, s32[])->").rstrip()  # so that %inner cannot pass for the entry
    for length in range(len("HloModule o"), len(whole)):
        with pytest.raises(tg.Error) as caught:
            tg.parse(whole[:length])
        assert "the text ends" in caught.value.message, whole[:length]
        assert caught.value.location.line == whole[:length].rstrip().count("\n") + 1


@pytest.mark.parametrize("kind", ["gzip", "xz"])
def test_a_compressed_file_that_is_cut_says_so(kind, tmp_path):
    (path := tmp_path / "dump").write_bytes(SAVED[kind][:90])
    with pytest.raises(tg.Error, match="dump: cannot decompress it, and it ends after 90 bytes"):
        tg.load(path)


def test_progress_follows_the_reading():
    positions = []
    modules_in(SEVERAL, "dump", positions.append)
    assert positions == sorted(positions) and positions[-1] > len(SEVERAL) - 10


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch, capsys, tmp_path):
    (path := tmp_path / "dump").write_text(CLEAN, encoding="utf-8")
    monkeypatch.setattr(console, "_LONG_READ", 10)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(console.gc, "disable", lambda: None)
    monkeypatch.setenv("TERM", "xterm")
    console.read_modules(str(path))
    assert ("reading" in capsys.readouterr().err) == is_terminal


@pytest.mark.parametrize("debug_info", [False, True])
def test_stablehlo(debug_info, backend):
    def function(x):
        return jax.nn.softmax(x @ normal(5, 40)), x.argmax(1)

    x = normal(3, 5)
    module = tg.parse(jax.jit(function).lower(x).as_text(debug_info=debug_info))
    assert_close(tg.compile(module, backend)(x), function(x))


def test_bad_stablehlo_has_a_place():
    text = jax.jit(jax.lax.neg).lower(normal(2)).as_text().replace("negate", "frobnicate")
    with pytest.raises(tg.Error, match=r"<text>:3:\d+: JAX cannot read this StableHLO: .*frobnicate"):
        tg.parse(text)


def test_the_column_of_bad_stablehlo_counts_characters():
    line = 'func.func @main(%x: tensor<f32> loc("größer")?)'
    with pytest.raises(tg.Error) as caught:
        tg.parse(f"// é\n{line}")
    assert (caught.value.location.line, caught.value.location.column) == (2, line.index("?") + 1)


def test_stablehlo_without_jax_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxlib", None)
    with pytest.raises(tg.Error, match=r"tensorglass\[jax\]"):
        tg.parse("module @m {\n}")
