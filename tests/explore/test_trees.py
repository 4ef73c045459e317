"""The tree printer."""

import io

import numpy as np
import pytest

import tensorglass as tg


def tree(item):
    tg.print_tree(item, file := io.StringIO())
    return file.getvalue().splitlines()


def test_a_scalar_expression(capsys):
    x = tg.Builder().parameter("x", "s32")
    tg.print_tree((x + x) - 2)
    assert capsys.readouterr().out.splitlines() == [
        "0 ops.subtract",
        "1 ├─ ops.add",
        "2 │  ├─ %x = parameter 0 : s32[]",
        "3 │  └─ see 2",
        "4 └─ literal 2",
    ]


def test_the_kernel_of_arange():
    assert tree(tg.Tensor.arange(10).schedule()[-1]) == [
        "0 store %0 through View(shape=(10,), strides=(1,), offset=0, mask=None, contiguous=True) : s32[10]",
        "1 └─ %0 = iota iota_dimension=0 : s32[10]",
    ]


def test_a_load_shows_its_stack_of_views():
    (kernel,) = tg.Tensor(np.ones(3, np.int32)).pad((2, 0)).broadcast_to((2, 5)).reshape(5, 2).sum(1).schedule()
    (line,) = [line for line in tree(kernel.tree) if " load " in line]
    assert line.endswith(
        "load %x0 through View(shape=(2, 5), strides=(0, 1), offset=-2, mask=((0, 2), (2, 5)), contiguous=False)"
        " then View(shape=(5, 2), strides=(2, 1), offset=0, mask=None, contiguous=True) : s32[3]"
    )


def test_a_loop_kernel():
    module = tg.parse("""kernel @k(%x: s32[4]) -> (%y: s32[4]) {
      for i in vector(4) { %a: s32 = load %x[i] %b: s32 = load %x[clamp(%a, 3)] store %y[3 - i] = %b } }
    def @main() { return 1 }""")
    assert tree(module.kernels["k"]) == [
        "0 kernel @k(%x: s32[4]) -> (%y: s32[4])",
        "1 └─ for i in vector(4)",
        "2    └─ store %y[3 - i]",
        "3       └─ %b = load %x[clamp(%0, 3)] : s32[]",
        "4          └─ %a = load %x[i] : s32[]",
    ]


def test_a_pattern():
    pattern = tg.patterns.parse("add(negate($value) | _, $value)")
    assert tree(pattern) == [
        "0 add, in either order",
        "1 ├─ any of",
        "2 │  ├─ negate",
        "3 │  │  └─ $value",
        "4 │  └─ _",
        "5 └─ $value",
    ]


def test_output_is_linear_however_much_is_shared_and_however_deep():
    x = tg.Builder().parameter("x")
    for _ in range(5000):
        x = x * x
    lines = tree(x)
    assert len(lines) < 2.1 * 5000
    assert max(map(len, lines)) < 100
    referred = {int(line.rpartition("see ")[2]) for line in lines if "see " in line}
    assert all("see " not in lines[number] for number in referred)
    assert sum("parameter" in line for line in lines) == 1


def test_names_stay_text():
    assert "\x1b" not in tree(tg.Builder().parameter("\x1b[2J"))[0]
    with pytest.raises(tg.Error, match="cannot print a str"):
        tree("add")
