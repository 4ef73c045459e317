"""A program as several compilation units, which are compiled at once and cached one by one."""

import threading

import numpy as np
import pytest
from support import assert_identical, normal

import tensorglass as tg
from tensorglass.codegen.cpu import units
from tensorglass.codegen.llvm import toolchain
from tensorglass.runtime.cpu import threads
from tensorglass.system.processes import isolated

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")
DEADLINE = 60
LOOP = """
def @test(%s: (s32[], f32[n, 40])) {
  %i = get-tuple-element(%s, index=0) %go = compare(%i, 0, direction="GT") return %go
}
def @body(%s: (s32[], f32[n, 40])) {
  %i = get-tuple-element(%s, index=0) %x = get-tuple-element(%s, index=1) %y = ops.softmax(%x) %j = subtract(%i, 1)
  return %j, %y
}
def @main(%i: s32[], %x: f32[n, 40]) { %s = tuple(%i, %x) %r = while(%s, condition=@test, body=@body) return %r }"""
TWINS = """
def @main(%a: f32[n, m], %b: f32[k, n], %c: f32[300]) {
  %p = ops.softmax(%a) %q = ops.softmax(%b) %r = ops.add(%c, 1) return %p, %q, %r
}"""
INPUTS = normal(3, 50), normal(7, 3), normal(300)
MODULES = [f"define i32 @f{number}() {{ ret i32 {number} }}" for number in range(6)]


@pytest.fixture
def compiled_units(monkeypatch):
    """The text of each unit that LLVM is given, with even the smallest programs split."""

    def recorded(texts, *rest):
        found.extend(texts)
        return toolchain.object_files(texts, *rest)

    found = []
    monkeypatch.setattr(units, "_FEWEST_TO_SPLIT", 0)
    monkeypatch.setattr(units, "_LEAST_TO_SPLIT", 0)
    monkeypatch.setattr(units, "_LONGEST_SHORT_KERNEL", 0)
    monkeypatch.setattr(units, "object_files", recorded)
    return found


def assert_right(text):
    results = tg.compile(tg.parse(text))(*INPUTS)
    for result, expected in zip(results, tg.compile(tg.parse(text), "interpreter")(*INPUTS), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_splitting_changes_no_bit_and_keeps_small_kernels_in_their_loop(compiled_units, monkeypatch):
    monkeypatch.setenv("TENSORGLASS_CACHE_DIR", "/dev/null")
    inputs = np.int32(3), normal(500, 40)
    split = tg.compile(tg.parse(LOOP))(*inputs)
    routines, *others = compiled_units
    assert others and ") alwaysinline" in routines and "define internal i1 @k0." in routines
    monkeypatch.setattr(units, "_LEAST_TO_SPLIT", 1 << 30)
    assert_identical(tg.compile(tg.parse(LOOP))(*inputs), split)


def test_kernels_that_differ_only_in_names_and_symbols_are_compiled_once(compiled_units):
    assert_right(TWINS)
    routines = compiled_units[0]
    assert routines.count("(ptr @kernel.") == 3
    assert routines.count("declare i1 @kernel.") == 2


def test_a_changed_program_compiles_only_what_changed(compiled_units):
    assert_right(TWINS)
    compiled_units.clear()
    assert_right(TWINS.replace("%c, 1", "%c, 2").replace("%p", "%renamed"))
    assert sum(unit.count("define i1 @kernel.") for unit in compiled_units) == 1


def test_damaged_units_are_compiled_again(compiled_units, cache_folder):
    assert_right(TWINS)
    count = len(compiled_units)
    for path in cache_folder.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert_right(TWINS)
    assert len(compiled_units) == 2 * count


def test_the_runtime_of_threads_is_compiled_once_for_all_processes(monkeypatch):
    threads._runtime.__wrapped__()
    monkeypatch.delattr(threads, "object_code")
    assert threads._runtime.__wrapped__().address("spread")


def before_emitting(monkeypatch, action):
    """Run `action` inside LLVM's call to emit code, and so under any lock that the call takes."""
    wrapper = toolchain.llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory
    emit = wrapper._cfn
    monkeypatch.setattr(wrapper, "_cfn", lambda *arguments: [action(), emit(*arguments)][1])


def test_threads_are_inside_llvm_at_once(monkeypatch):
    alone = toolchain.object_files(MODULES, toolchain.host(), 1)
    before_emitting(monkeypatch, threading.Barrier(3, timeout=DEADLINE).wait)
    assert toolchain.object_files(MODULES, toolchain.host(), 3) == alone


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(RuntimeError, match="parsing error"):
        toolchain.object_files([*MODULES, "nonsense", "more nonsense"], toolchain.host(), 3)


def test_ctrl_c_abandons_the_waiting_modules_and_leaves_no_thread(monkeypatch):
    def interrupt():
        emitted.append(True)
        if threading.current_thread() is threading.main_thread():
            threading.Timer(0.2, may_end.set).start()
            raise KeyboardInterrupt
        may_end.wait(DEADLINE)

    emitted, may_end = [], threading.Event()
    before_emitting(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        toolchain.object_files(MODULES, toolchain.host(), 2)
    assert len(emitted) <= 2
    assert "tensorglass-llvm" not in [thread.name for thread in threading.enumerate()]


def test_a_fork_waits_for_every_thread_inside_llvm(monkeypatch):
    def hold_up_the_assistant():
        if threading.current_thread().name == "tensorglass-llvm" and not has_begun.is_set():
            has_begun.set()
            may_end.wait(DEADLINE)
        has_begun.wait(DEADLINE)

    def in_child():
        return may_end.is_set(), len(toolchain.object_files(MODULES, toolchain.host(), 2))

    has_begun, may_end = threading.Event(), threading.Event()
    before_emitting(monkeypatch, hold_up_the_assistant)
    thread = threading.Thread(target=toolchain.object_files, args=[MODULES, toolchain.host(), 2])
    thread.start()
    assert has_begun.wait(DEADLINE)
    threading.Timer(0.3, may_end.set).start()
    assert isolated(in_child, DEADLINE) == (True, len(MODULES))
    thread.join()
