"""Random programs give the interpreter's results at every stage, and it gives XLA's. `make fuzz` tries many more."""

import contextlib
import random
from dataclasses import replace

import pytest
from random_programs import ANY_DTYPE, IN_XLA, MIXED, SMALL, Generator, function_of, random_inputs
from support import Compiled, as_tuple, assert_equal, assert_identical, narrower_targets, run_with_xla

import tensorglass as tg
from tensorglass.compiler import STAGES
from tensorglass.ir.nodes import parameter
from tensorglass.kernels.cpu import tiling


@pytest.fixture
def compile_variously(seed, monkeypatch):
    """For one of several machines and thread counts, and with threads even for small kernels."""
    choices = random.Random(seed)
    monkeypatch.setattr(tiling, "_SMALLEST_TASK", choices.choice([20, 500, tiling._SMALLEST_TASK]))
    target, threads = choices.choice(narrower_targets()), choices.choice([1, 2, 3])
    return lambda module: Compiled(module, threads=threads, target=target)


def test_native_code(seed, compile_variously):
    module = Generator(seed).program(10)
    compilation, inputs = compile_variously(module), random_inputs(module, seed)
    assert_identical(compilation.native(*inputs), compilation.interpreted(*inputs))
    assert_identical(inputs, random_inputs(module, seed))


def extents_for(seed):
    return (*MIXED, 0, 0) if seed % 4 == 0 else MIXED


def test_native_code_on_every_kind_of_dtype(seed, compile_variously):
    module = Generator(seed, extents_for(seed), among=ANY_DTYPE).program(7)
    compilation, inputs = compile_variously(module), random_inputs(module, seed)
    assert_identical(compilation.native(*inputs), compilation.interpreted(*inputs))


def one_op_at_a_time(module, inputs):
    """With XLA, whose optimiser then has nothing to get wrong."""
    values = dict(zip(module.entry.parameters, inputs, strict=True))
    for node in (node for node in module.entry.nodes if node not in values):
        operands = [values[operand] for operand in node.operands]
        if node.op in ("tuple", "get-tuple-element"):
            values[node] = operands if node.op == "tuple" else operands[0][node.attributes["index"]]
            continue
        given = [parameter(number, operand.type) for number, operand in enumerate(node.operands)]
        alone = replace(
            module, functions={**module.functions, "main": function_of("main", given, node.with_operands(given))}
        )
        results = run_with_xla(alone.pruned().hlo(), *as_tuple(operands))
        values[node] = results if node.type.parts else results[0]
    return values[module.entry.result]


def test_the_interpreter_agrees_with_xla(seed):
    """XLA does not keep the sign of a zero."""
    module = Generator(seed, extents_for(seed), most_elements=5000, among=IN_XLA, portable=True).program(6)
    inputs = random_inputs(module, seed)
    ours = tg.compile(module, "interpreter")(*inputs)
    if 0 not in extents_for(seed):  # XLA's optimiser may crash on empty tensors
        with contextlib.suppress(AssertionError):
            return assert_equal(ours, run_with_xla(module.hlo(), *inputs))
    return assert_equal(ours, one_op_at_a_time(module, inputs))


def test_symbolic_sizes(seed, compile_variously):
    module = Generator(seed, symbolic=True).program(7)
    compilation = compile_variously(module)
    for n, m in (1, 5), (19, 16), (37, 2), (0, 3):
        inputs = random_inputs(module, seed, n=n, m=m)
        assert_identical(compilation.native(*inputs), compilation.interpreted(*inputs))


def test_every_stage_survives_text_and_means_the_same(seed, compile_variously):
    """The interpreter tests each access of a kernel, so this also finds any that is out of bounds."""
    module = Generator(seed, SMALL, symbolic=seed % 3 == 0, most_elements=450 if seed % 3 == 0 else 80).program(6)
    compilation, inputs = compile_variously(module), random_inputs(module, seed, n=3, m=2)
    expected = compilation.interpreted(*inputs)
    for stage in STAGES:
        text = getattr(compilation, stage).text(constants=True)
        assert tg.parse(text).text(constants=True) == text
        assert_identical(tg.compile(tg.parse(text), "interpreter")(*inputs), expected)


def test_printed_kernels_run_natively(seed, compile_variously):
    module = Generator(seed, symbolic=seed % 3 == 0).program(6)
    compilation, inputs = compile_variously(module), random_inputs(module, seed, n=35, m=9)
    reread = compile_variously(tg.parse(compilation.kernels.text(constants=True)))
    assert_identical(reread.native(*inputs), compilation.interpreted(*inputs))
