"""A `.pt2` file gives the module that its program does, and reading one runs no code from it."""

import builtins
import io
import json
import logging
import pickle
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import sympy
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._sympy import functions
from torch_support import assert_same, exported, run

import tensorglass as tg
from tensorglass.formats.pt2.expressions import parse_expression
from tensorglass.system.forking import NO_FORK
from tensorglass_command import main

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
WAY_ROUND = r"(?s:.*)tg\.load\(torch\.export\.load\(path\)\)"
PICKLED = {"is_param": False, "use_pickle": True, "tensor_meta": None}
kernel_calls = []


@torch.library.custom_op("pt2_tests::scale", mutates_args=())
def scale(x: torch.Tensor, mode: str) -> torch.Tensor:
    kernel_calls.append(mode)
    return x * 2


scale.register_fake(lambda x, mode: torch.empty_like(x))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """Each piece of code in these archives would make this file."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "marker"
    assert not (tmp_path / "marker").exists()


MAKE_MARKER = "open('marker', 'w').close()"


class MakesMarker:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


def parts_of(program):
    torch.export.save(program, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write(parts, path, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in parts.items():
            archive.writestr(f"archive/{name}", content if isinstance(content, bytes) else json.dumps(content))
    return path


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(3.0))

    def forward(self, x):
        return x * self.weight


@pytest.fixture(scope="module")
def small():
    return parts_of(exported(Small(), torch.ones(2, 3), dynamic_shapes=[{0: Dim("rows")}]))


@pytest.fixture
def parts(small):
    """The parts of a small archive, to be changed. Those in JSON are parsed."""
    return {name: json.loads(content) if name.endswith(".json") else content for name, content in small.items()}


def graph_of(parts):
    return parts[GRAPH]["graph_module"]["graph"]


def replace_string(parts, old, new):
    for name in GRAPH, WEIGHTS:
        parts[name] = json.loads(json.dumps(parts[name]).replace(f': "{old}"', f": {json.dumps(new)}"))


def add_call(parts, target, *arguments, **keywords):
    inputs = [{"name": "", "arg": argument, "kind": 1} for argument in arguments]
    inputs += [{"name": name, "arg": argument, "kind": 2} for name, argument in keywords.items()]
    graph_of(parts)["nodes"].append({"target": target, "inputs": inputs, "outputs": [], "metadata": {}})


def subgraph(name):
    graph = {"inputs": [], "outputs": [], "nodes": [], "tensor_values": {}, "sym_int_values": {}, "sym_bool_values": {}}
    return {"as_graph": {"name": name, "graph": graph}}


def assert_gives_the_right_values(path):
    assert_same(run(tg.compile(tg.load(path), "interpreter"), torch.ones(4, 3)), Small()(torch.ones(4, 3)))


def assert_refused(parts, cause):
    with pytest.raises(tg.Error, match=r"^bad\.pt2: cannot load this \.pt2 file: .*" + cause):
        tg.load(write(parts, "bad.pt2"))


def saved_and_loaded(program, folder):
    """The module of the program's file, which must be that of the program."""
    torch.export.save(program, folder / "model.pt2")
    module = tg.load(folder / "model.pt2")
    # PyTorch numbers these anew each time: the source that it generates for `no_grad`, and the nodes of its assertions.
    counters = re.compile(r"<eval_with_key>\.\d+|on node '\w+'")
    read, expected = (counters.sub("", x.text(constants=True)) for x in (module, tg.load(program)))
    assert read == expected
    return module


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.whole = nn.Buffer(torch.randn(4, 6))
        self.strided = nn.Buffer(self.whole[1:, ::2].T)
        self.repeated = nn.Buffer(torch.randn(3).expand(3, 3))
        self.transient = nn.Buffer(torch.randn(3), persistent=False)
        self.empty = nn.Buffer(torch.zeros(0, 3))
        self.narrow = nn.Buffer(torch.randn(3).bfloat16())
        self.total = nn.Buffer(torch.zeros(3))
        self.constant = torch.randn(5)[2:]

    def forward(self, pair, *, factor):
        y = self.tied(self.first(pair["x"])) @ self.strided @ self.repeated + self.transient + self.constant
        self.total.add_(y.sum(0))
        pair["y"].mul_(factor)
        with torch.no_grad():
            joined = torch.cat([y, self.empty]).clamp(max=float("inf")) * self.narrow * torch.tensor(2.0)
        return {"joined": joined, "nothing": None}


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_weights_of_every_kind_and_mutation(tmp_path):
    model, pair = Weights().requires_grad_(False), {"x": torch.randn(4, 3), "y": torch.ones(2)}
    sizes = {"pair": {"x": {0: Dim("rows", min=3, max=9)}, "y": None}, "factor": None}
    module = saved_and_loaded(torch.export.export(model, (pair,), {"factor": 3}, dynamic_shapes=sizes), tmp_path)

    x, y = torch.randn(7, 3), torch.ones(2)
    results = run(tg.compile(module, "interpreter"), x, y.clone())
    assert_same(results, [model({"x": x, "y": y}, factor=3)["joined"], model.total, y])


def test_branches_and_sizes_that_depend_on_data(tmp_path):
    def function(x, doubled):
        chosen = x[x > 0]
        branch = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return chosen, torch.ones(chosen.shape[0] + 1), branch, doubled[::3]

    length = Dim("length", min=4, max=50)
    program = exported(function, torch.randn(8), torch.randn(16), dynamic_shapes=[({0: length}, {0: 2 * length})])
    module = saved_and_loaded(program, tmp_path)
    x, doubled = torch.randn(5), torch.randn(10)
    assert_same(run(tg.compile(module, "interpreter"), x, doubled), function(x, doubled))


def test_a_derived_dimension_whose_root_is_no_input_size(tmp_path):
    def function(x):
        return nn.functional.avg_pool1d(x[1:].view(1, -1), 2).expand(3, -1).reshape(-1)

    sizes = [({0: 2 * Dim("half", min=4, max=50) + 1},)]
    module = saved_and_loaded(exported(function, torch.randn(17), dynamic_shapes=sizes), tmp_path)
    x = torch.randn(11)
    assert_same(run(tg.compile(module, "interpreter"), x), function(x))


def test_a_custom_op_is_printed_and_its_kernel_is_not_run(tmp_path, parts, marker):
    program = exported(lambda x: scale(x, "a mode"), torch.ones(3))
    assert "pt2_tests.scale(" in str(saved_and_loaded(program, tmp_path))

    # PyTorch knows the value of a sum of two numbers, and would fold the op that takes it.
    graph = graph_of(parts)
    graph["tensor_values"]["known"] = {**graph["tensor_values"]["p_weight"], "sizes": [], "strides": []}
    add_call(parts, "torch.ops.aten.add.Tensor", self={"as_float": 1.0}, other={"as_float": 2.0})
    graph["nodes"][-1]["outputs"] = [{"as_tensor": {"name": "known"}}]
    for argument in graph["nodes"][-1]["inputs"]:
        argument["kind"] = 1
    add_call(parts, "torch.ops.pt2_tests.scale.default", x={"as_tensor": {"name": "known"}}, mode={"as_string": "a"})
    graph["tensor_values"]["scaled"] = graph["tensor_values"]["known"]
    graph["nodes"][-1]["outputs"] = [{"as_tensor": {"name": "scaled"}}]
    tg.load(write(parts, "folded.pt2"))
    assert not kernel_calls


def test_output_types_need_not_be_registered(tmp_path):
    @dataclass
    class Output:
        logits: torch.Tensor

    torch.export.register_dataclass(Output, serialized_type_name="absent.Output")
    try:
        torch.export.save(exported(lambda x: Output(x + 1), torch.ones(2)), tmp_path / "model.pt2")
    finally:
        torch.utils._pytree._deregister_pytree_node(Output)
    assert "aten.add" in str(tg.load(tmp_path / "model.pt2"))


def test_what_is_not_needed_is_not_read(parts, marker, monkeypatch):
    Path("makes_marker.py").write_text(MAKE_MARKER)
    monkeypatch.syspath_prepend(".")
    torch.save(MakesMarker(), pickled := io.BytesIO())
    parts["data/sample_inputs/model.pt"] = parts["data/weights/unused"] = pickled.getvalue()
    parts[WEIGHTS]["config"]["unused"] = {**PICKLED, "path_name": "unused"}
    parts["data/aotinductor/model/model.so"] = b"not a library"
    parts[GRAPH]["guards_code"] = [MAKE_MARKER]
    context = {"default_factory_module": "makes_marker", "default_factory_name": "open", "dict_context": []}
    spec = json.dumps([1, {"type": "collections.defaultdict", "context": context, "children_spec": []}])
    call = parts[GRAPH]["graph_module"]["module_call_graph"][0]["signature"]
    call.update(out_spec=spec, forward_arg_names=[f"x={MAKE_MARKER}"])

    Path("dumps").mkdir()
    assert_gives_the_right_values(write(parts, "dumps/module_0001.hlo"))
    for command in ["grep", "aten.mul", "dumps"], ["stats", "dumps/module_0001.hlo"]:
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0 and "aten.mul" in result.output, result.output
    assert "makes_marker" not in sys.modules


def test_a_pickle_that_is_needed_is_refused_by_name(parts, marker):
    parts[WEIGHTS]["config"]["weight"]["use_pickle"] = True
    torch.save(MakesMarker(), pickled := io.BytesIO())
    parts["data/weights/weight_0"] = pickled.getvalue()
    assert_refused(parts, "weight is not a plain tensor, and its part data/weights/weight_0 is a pickle" + WAY_ROUND)

    Path("dumps").mkdir()
    write(parts, "dumps/module_0001.hlo")
    for command in ["grep", "aten.mul", "dumps"], ["stats", "dumps/module_0001.hlo"]:
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 2 and "weight_0 is a pickle" in result.output, result.output


def test_a_tensor_subclass_is_refused(marker):
    model = Small()
    model.weight = nn.Parameter(TwoTensor(torch.ones(3), torch.ones(3)))
    assert_refused(parts_of(exported(model, torch.ones(3))), "weight is not a plain tensor" + WAY_ROUND)


@pytest.mark.parametrize("part", ["data/weights/model.pt", "data/constants/model.pt"])
def test_older_layouts_are_refused(part, parts, marker):
    torch.save(MakesMarker(), pickled := io.BytesIO())
    assert_refused({**parts, part: pickled.getvalue()}, f"{part} is a pickle" + WAY_ROUND)
    oldest = {"serialized_exported_program.json": b"{}", "serialized_state_dict.pt": pickled.getvalue()}
    assert_refused(oldest, "serialized_state_dict.pt is a pickle" + WAY_ROUND)


def test_a_custom_object_is_refused(parts, marker):
    argument = {"name": "queue", "class_fqn": "my.Queue"}
    graph_of(parts)["inputs"].append({"as_custom_obj": argument})
    parts["data/constants/opaque_obj_0"] = pickle.dumps(MakesMarker())
    payload = {**PICKLED, "path_name": "opaque_obj_0"}
    parts["data/constants/model_constants_config.json"]["config"]["queue"] = payload
    assert_refused(parts, "my.Queue, which is a pickle" + WAY_ROUND)


@pytest.mark.parametrize(
    "text",
    [
        MAKE_MARKER,
        f"Add(Integer(1), {MAKE_MARKER!r})",
        f"Max({MAKE_MARKER!r}, Integer(1))",
        f"Symbol({MAKE_MARKER!r})",
        f"Float({MAKE_MARKER!r})",
        f"Symbol('s0', integer={MAKE_MARKER})",
        "Pow(Integer(9), Pow(Integer(9), Integer(60)))",
        "Add(" * 1000,
    ],
    ids=lambda text: text[:12],
)
def test_size_expressions_are_not_evaluated(text, parts, marker):
    graph_of(parts)["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = text
    assert_refused(parts, "is not a size expression")


def test_size_expressions_parse_to_what_was_written():
    n, u = sympy.Symbol("s7", positive=True, integer=True), sympy.Symbol("u0", integer=True)
    for expression in (
        functions.Max(1, functions.FloorDiv(n**2 - 3, 2), functions.PythonMod(u, n)),
        functions.TruncToInt(functions.OpaqueUnaryFn_sqrt(functions.ToFloat(n)) * -1.25e-7),
        sympy.Piecewise((n / 2, sympy.Eq(u, 1) | (u < -4)), (functions.BitwiseFn_bitwise_and(n, u), True)),
    ):
        assert parse_expression(sympy.srepr(expression)) == expression


def test_text_cannot_stand_for_a_number(parts, marker):
    graph_of(parts)["tensor_values"]["x"]["sizes"][0]["as_expr"]["hint"] = {"as_int": MAKE_MARKER}
    assert_refused(parts, "SymExprHint.as_int cannot be")


NAME, TENSOR, NO = {"as_string": "marker"}, {"as_tensor": {"name": "x"}}, {"as_bool": False}
WRAP = "torch.ops.higher_order.wrap_with_set_grad_enabled"
CALLS = {
    "torch.os.mkdir": ("not an op that is known to be safe", NAME),
    "_operator.attrgetter": ("not an op that is known to be safe", NAME),
    "_operator.mod": ("cannot be given", NAME, NAME),
    "torch.save": ("not an op that is known to be safe", TENSOR, NAME),
    "torch.ops.higher_order.print": ("not an op that is known to be safe", NAME),
    "torch.ops.aten.save.default": ("not a registered tensor op", TENSOR, NAME),
    "torch.ops.absent.op.default": ("not a registered tensor op", TENSOR),
    "torch.ops.aten.from_file.default": ("may act outside", NAME, {"as_bool": True}, {"as_int": 1}),
    "torch.ops.aten._print.default": ("may act outside", NAME),
    "torch.ops.export.access_subclass_inner_tensor.default": ("may act outside", TENSOR, NAME),
    "torch.ops.higher_order.wrap": ("not an op that is known to be safe", {"as_operator": "torch.os.mkdir"}, NAME),
    WRAP: ("a subgraph cannot be named 'to_folder'", NO, subgraph("to_folder"), NAME),
}


@pytest.mark.parametrize("target", CALLS)
def test_only_harmless_ops_are_called(target, parts, marker):
    cause, *arguments = CALLS[target]
    add_call(parts, target, *arguments)
    assert_refused(parts, cause)


def test_the_name_of_an_input_is_not_source_code(parts, marker):
    name = f"x={MAKE_MARKER}"
    replace_string(parts, "x", name)
    graph_of(parts)["tensor_values"][name] = graph_of(parts)["tensor_values"].pop("x")
    assert_refused(parts, "must be an identifier")


def test_the_name_of_a_keyword_is_not_source_code(parts, marker):
    add_call(parts, WRAP, NO, subgraph("body"), **{f"a=0)\ndef other(a={MAKE_MARKER}):\n    dict(b": NO})
    assert_refused(parts, "must be an identifier")


@pytest.mark.parametrize("name", [f'w" if {MAKE_MARKER} else "w', "__class__.if.graph"])
def test_a_weight_may_have_any_name(name, parts, marker):
    replace_string(parts, "weight", name)
    parts[WEIGHTS]["config"][name] = parts[WEIGHTS]["config"].pop("weight")
    assert name in [node.name for node in tg.load(write(parts, "model.pt2")).entry.nodes]
    assert_gives_the_right_values("model.pt2")


def test_metadata_is_not_source_code(parts, marker, monkeypatch):
    monkeypatch.setenv("FX_GRAPH_SHOW_META", "1")
    text = '"""+str(open("marker","w"))'
    graph_of(parts)["nodes"][-1]["metadata"]["stack_trace"] = text
    graph_of(parts)["inputs"].append({"as_string": text})
    constant_input = {"name": "label", "value": {"as_string": text}}
    parts[GRAPH]["graph_module"]["signature"]["input_specs"].append({"constant_input": constant_input})
    assert_gives_the_right_values(write(parts, "model.pt2"))


def test_an_open_vmap_does_not_outlast_reading(parts, marker):
    target = "torch._functorch.predispatch._vmap_increment_nesting"
    add_call(parts, target, {"as_int": 2}, {"as_string": "error"})
    graph_of(parts)["nodes"][-1]["outputs"] = [{"as_none": True}]
    tg.load(write(parts, "model.pt2"))
    assert torch._C._functorch.get_dynamic_layer_stack_depth() == 0


def weight_of(parts):
    return parts[WEIGHTS]["config"]["weight"]["tensor_meta"]


DAMAGE = {
    "weight_0 is missing": lambda parts: parts.pop("data/weights/weight_0"),
    "needs 12 bytes, and its part data/weights/weight_0 has 8": lambda parts: parts.update(
        {"data/weights/weight_0": bytes(8)}
    ),
    "weight has no values": lambda parts: parts.update({"data/weights/weight_0": b""}),
    "offset -1": lambda parts: weight_of(parts).update(storage_offset={"as_int": -1}),
    "TensorMeta.dtype cannot be 99": lambda parts: weight_of(parts).update(dtype=99),
    "more than can be read": lambda parts: weight_of(parts).update(sizes=[{"as_int": 2**50}], strides=[{"as_int": 0}]),
    "model.json is not JSON": lambda parts: parts.update({GRAPH: b"[" * 100_000}),
    "Graph lacks nodes": lambda parts: graph_of(parts).pop("nodes"),
    "uses 'x', which it does not define": lambda parts: graph_of(parts)["inputs"].pop(),
    "schema has version 99": lambda parts: parts[GRAPH]["schema_version"].update(major=99),
    "byteorder is 'middle'": lambda parts: parts.update(byteorder=b"middle"),
    "only the machine code": lambda parts: parts.update({"data/aotinductor/model/a.so": parts.pop(GRAPH)}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, parts, marker):
    DAMAGE[cause](parts)
    assert_refused(parts, cause)


def test_pytorch_logs_no_traceback(parts, marker, monkeypatch):
    records = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda logger, record: records.append(record))
    graph_of(parts)["nodes"][-1]["target"] = "torch.ops.aten.dot.default"
    graph_of(parts)["nodes"][-1]["inputs"][1]["name"] = "tensor"
    with pytest.raises(tg.Error, match="PyTorch cannot decompose") as caught:
        tg.load(write(parts, "bad.pt2"))
    assert "\n" not in str(caught.value) and not records


def test_checksums_are_verified_if_there_are_any(parts, marker):
    whole, weight = write(parts, Path("model.pt2")).read_bytes(), parts["data/weights/weight_0"]
    Path("bad.pt2").write_bytes(whole.replace(weight, weight[::-1]))
    with pytest.raises(tg.Error, match="the part data/weights/weight_0 is damaged"):
        tg.load("bad.pt2")

    checksum = zipfile.ZipFile("model.pt2").getinfo("archive/data/weights/weight_0").CRC.to_bytes(4, "little")
    Path("unchecked.pt2").write_bytes(whole.replace(checksum, bytes(4)))
    assert_gives_the_right_values("unchecked.pt2")


def test_a_zip_bomb_is_refused_before_it_is_unpacked(parts, marker, monkeypatch):
    assert_gives_the_right_values(write(parts, "model.pt2", zipfile.ZIP_DEFLATED))
    monkeypatch.setattr("tensorglass.formats.pt2.archive.free_memory", lambda: 128 << 20)
    parts[GRAPH] = b" " * (5 << 20)
    with pytest.raises(tg.Error, match=r"with models/model\.json it unpacks to .* more than can be read"):
        tg.load(write(parts, "bomb.pt2", zipfile.ZIP_DEFLATED))


def test_a_fork_waits_for_the_late_imports(tmp_path, monkeypatch):
    program = torch.export.export(nn.ReLU(), (torch.ones(2),))
    torch.export.save(program, tmp_path / "model.pt2")
    real_import, was_guarded = builtins.__import__, {}

    def watched_import(name, *arguments, **options):
        if name.startswith("tensorglass.formats.pt2."):
            was_guarded[name.rpartition(".")[2]] = NO_FORK._is_owned()
        return real_import(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", watched_import)
    tg.load(tmp_path / "model.pt2")
    tg.load(program)
    assert was_guarded["reader"] and was_guarded["programs"]
