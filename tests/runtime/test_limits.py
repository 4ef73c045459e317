"""Past each limit of `docs/limits.md` comes a clear refusal, under a cap on memory and time. Within it, all works."""

import gzip
import resource

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from guard_pages import fence_every_buffer
from random_programs import ANY_DTYPE, Generator, random_inputs
from support import assert_identical

import tensorglass as tg
from tensorglass.codegen.llvm import memory
from tensorglass.system.processes import Death, isolated
from tensorglass_command import main

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")
ROOM, DEADLINE = 1 << 30, 60


def capped(work):
    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ROOM,) * 2)
        return work()

    return isolated(limited, DEADLINE)


def run(path, *options):
    def command():
        result = CliRunner().invoke(main, ["run", str(path), "--threads", "1", *options])
        return result.exit_code, result.output

    return capped(command)


def chain(count, link, start="ROOT r = s32[] negate(p)"):
    """Of functions, each of which uses the one before."""
    bodies = [start, *(link.format(f"f{number}") for number in range(count))]
    functions = (f"{'ENTRY ' * (n == count)}f{n} {{ p = s32[] parameter(0)\n{x} }}" for n, x in enumerate(bodies))
    test = "test { p = s32[] parameter(0) ROOT r = pred[] compare(p, p), direction=NE }"
    return "\n".join(["HloModule m", test, *functions])


def of_rank(rank):
    return f"def @main(%x: f32[{'1, ' * (rank - 1)}2]) {{ %y = ops.transpose(%x) %z = ops.softmax(%y) return %z }}"


def doubling(step):
    return (
        "def @main(%x0: f32[]) {" + " ".join(f"%x{n + 1} = {step}(%x{n}, %x{n})" for n in range(60)) + " return %x60 }"
    )


LOOP, CALL = "ROOT r = s32[] while(p), condition=test, body={0}", "q = s32[] call(p), to_apply={0} ROOT r = s32[] "
WITHIN = {
    "loops": chain(100, LOOP),
    "calls": chain(2000, CALL + "negate(q)"),
    "tuples": f"def @main(%x: {'(' * 120}f32[]{',)' * 120}) {{ return %x }}",
    "rank": of_rank(60),
}
BEYOND = {
    "loops and branches can be nested only 100 deep": chain(3000, LOOP),
    "has over 5,000,000 nodes": chain(60, CALL + "call(q), to_apply={0}"),
    "types can be nested only 128 deep": f"def @main(%x: {'(' * 129}f32[]{',)' * 129}) {{ return %x }}",
    "nested too deeply": f"def @main(%x: {'(' * 100_000}",
    "a type can have only 100,000 parts": doubling("tuple"),
    "only 100,000 parts": "def @many(%a, %b) { return %a, %b" + ", %a" * 400 + " }" + doubling("@many"),
    "more than 60 axes": of_rank(61),
    "more than 2^56 elements": "def @main() { %x: s8[4294967296, 4294967296] = iota(iota_dimension=0) return %x }",
    "%x is f32[100000, 100000], of 37.3 GiB": "def @main(%x: f32[100000, 100000]) { return %x }",
}


@pytest.mark.parametrize("name", WITHIN)
def test_within_the_limits(name, tmp_path):
    (path := tmp_path / "program").write_text(WITHIN[name])
    status, output = run(path, "--verify")
    assert status == 0 and "verified" in output, output


@pytest.mark.parametrize("cause", BEYOND)
def test_beyond_them(cause, tmp_path):
    (path := tmp_path / "program").write_text(BEYOND[cause])
    status, output = run(path)
    assert status == 2 and cause in output and output.startswith(f"error: {path}"), output


def test_files_that_are_too_large(tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(b" " * (1 << 24), 1) * 1000)
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(50 << 30)
    for path in tmp_path / "bomb", tmp_path / "sparse", "/dev/zero":
        status, output = run(path)
        assert status == 2 and "more than can be read" in output


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_program_that_needs_too_much_memory_names_its_largest_buffers_before_it_takes_any(target):
    def attempt():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with pytest.raises(tg.Error) as caught:
            program(np.ones((20_000, 1), np.float32))
        return (
            str(caught.value),
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
            program(np.ones((2, 1), np.float32)),
        )

    text = """def @main(%x: f32[n, 1]) {
      %t = ops.transpose(%x)
      %pairs = ops.matmul(%x, %t)
      %y = ops.matmul(%pairs, %x)
      return %y }"""
    program = tg.compile(tg.parse(text), target)
    message, kibibytes, afterwards = capped(attempt)
    assert "there is not enough memory: it needs 1.49 GiB" in message and kibibytes < 50_000
    assert "note: %pairs is f32[20000, 20000], of 1.49 GiB, at <text>:3:" in message and (afterwards == 2).all()


# Guard pages


def test_random_programs_between_guard_pages(seed, monkeypatch):
    module = Generator(20_000 + seed, **[{}, {"among": ANY_DTYPE}, {"symbolic": True}][seed % 3]).program(7)
    inputs = random_inputs(module, seed, n=21, m=3)
    expected = tg.compile(module, "interpreter")(*inputs)
    for is_at_end in False, True:
        with monkeypatch.context() as patch:
            fence_every_buffer(patch, is_at_end)
            assert_identical(tg.compile(module, threads=2)(*inputs), expected)


@pytest.mark.parametrize("slip", [-1, 1])
def test_guard_pages_catch_a_load_one_element_off(slip, monkeypatch):
    def attempt():
        return tg.compile(tg.parse("def @main(%x: f32[99]) { %y = negate(%x) return %y }"))(np.ones(99, np.float32))

    load = memory.Memory.load
    fence_every_buffer(monkeypatch, is_at_end=slip > 0)
    monkeypatch.setattr(memory.Memory, "load", lambda self, index, *rest: load(self, index + slip, *rest))
    assert isolated(attempt, DEADLINE) == Death("dies of SIGSEGV")
