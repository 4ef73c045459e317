"""Reading ONNX files, and the standard interface for back ends."""

import gzip
import mmap
import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx_suite
import pytest
from onnx import helper, numpy_helper
from onnx_support import assert_agrees, floats, integers, model

import tensorglass as tg
from tensorglass import onnx_backend
from tensorglass.formats.onnx.external_data import external_data_files

WEIGHTS = floats(40, 30)


def layer(is_input=False):
    proto = model(
        f"({'float[40, 30] w, ' * is_input}float[batch, 40] x) => (float[batch, 30] y) {{ y = MatMul(x, w) }}"
    )
    proto.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return proto


def assert_multiplies(program, weights=WEIGHTS, **named):
    np.testing.assert_allclose(program(floats(2, 40), **named), floats(2, 40) @ weights, atol=1e-5)


def saved_apart(folder, location="weights.bin"):
    onnx.save(layer(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    proto = onnx.load(folder / "model.onnx", load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_model_is_told_by_its_content(tmp_path, pack):
    (tmp_path / "anything.txt").write_bytes(pack(layer().SerializeToString()))
    assert_multiplies(tg.compile(tg.load(tmp_path / "anything.txt")))


def test_a_program_maps_its_copy_of_external_data(tmp_path):
    assert_mapped(tg.load(saved_apart(tmp_path)).with_weights_read())


def overwrite(path):
    """As `cp -p` does from a build whose files all have one date."""
    before = path.stat()
    path.write_bytes((2 * WEIGHTS).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path):
    path.with_name("new").write_bytes((2 * WEIGHTS).tobytes())
    path.with_name("new").replace(path)


SPOILING = {"overwritten": overwrite, "truncated": lambda path: path.write_bytes(b"")}
REPLACING = {"renamed over": rename_over, "deleted": os.unlink}


@pytest.mark.parametrize("change", [*SPOILING, *REPLACING])
def test_a_program_keeps_the_weights_that_it_was_loaded_with(tmp_path, change, backend):
    program = tg.compile(tg.load(saved_apart(tmp_path)), backend)
    assert_multiplies(program)
    (SPOILING | REPLACING)[change](tmp_path / "weights.bin")
    for each in program, pickle.loads(pickle.dumps(program)):
        assert_multiplies(each)
        np.testing.assert_allclose(each(floats(7, 40)), floats(7, 40) @ WEIGHTS, atol=1e-5)


USES = {
    "compile": tg.compile,
    "interpret": lambda module: tg.compile(module, "interpreter"),
    "text": lambda module: module.text(constants=True),
    "pickle": pickle.dumps,
    "diff": lambda module: tg.diff(module, module),
    "rewrite": tg.rewrite,
    "value": lambda module: next(x for x in module.entry.nodes if x.op == "constant").attributes["value"].sum(),
}


@pytest.mark.parametrize("change", SPOILING)
def test_a_module_whose_data_has_changed_gives_its_structure_but_no_weights(tmp_path, change):
    module = tg.load(saved_apart(tmp_path))
    SPOILING[change](tmp_path / "weights.bin")
    # So these read none.
    assert tg.stats(module, sizes={"batch": 1}).flops == 2 * 40 * 30
    assert len(tg.find("onnx.MatMul(_, constant)", tg.check(module))) == 1
    assert "constants[0]" in module.text() and "MatMul" in tg.to_dot(module)
    for use in USES.values():
        with pytest.raises(tg.Error, match=r"weights\.bin: this file has changed since its model was loaded"):
            use(module)


@pytest.mark.parametrize("change", REPLACING)
def test_a_module_keeps_data_that_is_only_unlinked(tmp_path, change):
    module = tg.load(saved_apart(tmp_path))
    REPLACING[change](tmp_path / "weights.bin")
    assert_multiplies(tg.compile(module))


def test_external_data_acts_as_an_array(tmp_path):
    module = tg.load(saved_apart(tmp_path))
    value = next(node for node in module.entry.nodes if node.op == "constant").attributes["value"]
    assert (value == WEIGHTS).all() and (2 * value)[3, 4] == 2 * value[3, 4] and value.T.shape == (30, 40)
    assert tg.parse(module.text(constants=True)) == module


def test_external_data_of_length_zero_takes_what_its_type_needs(tmp_path):
    proto = onnx.load(path := saved_apart(tmp_path), load_external_data=False)
    next(x for x in proto.graph.initializer[0].external_data if x.key == "length").value = "0"
    path.write_bytes(proto.SerializeToString())
    assert_multiplies(tg.compile(tg.load(path)))


def test_external_data_of_four_bits_and_with_a_default(tmp_path):
    proto = model("(float scale) => (y) { y = DequantizeLinear(w, scale) }")
    codes = (np.arange(10_001) % 15 - 7).astype(ml_dtypes.int4)
    proto.graph.initializer.append(numpy_helper.from_array(codes, "w"))
    onnx.save(proto, tmp_path / "packed.onnx", save_as_external_data=True)
    assert (tg.compile(tg.load(tmp_path / "packed.onnx"))(0.5) == codes.astype(np.float32) / 2).all()
    onnx.save(layer(is_input=True), tmp_path / "default.onnx", save_as_external_data=True)
    assert_multiplies(tg.compile(tg.load(tmp_path / "default.onnx")))


def assert_mapped(module):
    owner = next(node for node in module.entry.nodes if node.op == "constant").attributes["value"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(getattr(owner, "obj", owner), mmap.mmap)
    assert_multiplies(tg.compile(module))


def test_a_download_cache_may_link_to_a_model_and_its_data(tmp_path):
    for name in "blobs", "snapshot":
        (tmp_path / name).mkdir()
    saved_apart(tmp_path / "blobs")
    for name in "model.onnx", "weights.bin":
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_multiplies(tg.compile(tg.load(tmp_path / "snapshot" / "model.onnx")))


@pytest.mark.parametrize("way", ["../other.bin", "absolute", "link.bin"])
def test_external_data_must_be_in_the_folder_of_the_model(tmp_path, way):
    (tmp_path / "other.bin").write_bytes(WEIGHTS.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(tg.Error, match=r"model\.onnx: the external data .* is outside the model's folder"):
        tg.load(saved_apart(folder, str(tmp_path / "other.bin") if way == "absolute" else way))


def test_external_data_that_is_missing_or_short(tmp_path):
    path = saved_apart(tmp_path)
    with pytest.raises(tg.Error, match="must be loaded from the path of its file"):
        tg.load(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").write_bytes(b"1234")
    with pytest.raises(tg.Error, match=r"weights\.bin ends before the data of w"):
        tg.load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(tg.Error, match=r"weights\.bin is missing"):
        tg.load(path)


def test_the_weights_of_a_large_model_are_mapped_but_its_file_may_change(tmp_path, monkeypatch):
    monkeypatch.setattr(tg.formats.onnx.reader, "LARGE", 1)
    onnx.save(layer(), tmp_path / "model.onnx")
    module = tg.load(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").write_bytes(bytes(9000))
    assert_mapped(module)


def test_a_large_model_may_state_that_its_weights_are_inside_it(tmp_path, monkeypatch):
    """So does any model that was loaded with external data and saved without, as ONNX Runtime's quantiser does."""
    monkeypatch.setattr(tg.formats.onnx.reader, "LARGE", 1)
    proto = layer()
    for tensor in proto.graph.initializer:
        tensor.data_location = onnx.TensorProto.DEFAULT
    onnx.save(proto, tmp_path / "model.onnx")
    assert_mapped(tg.load(tmp_path / "model.onnx"))


@pytest.mark.parametrize("large", [1, 1 << 30])
def test_a_model_that_is_cut_anywhere_is_refused(tmp_path, monkeypatch, large):
    monkeypatch.setattr(tg.formats.onnx.reader, "LARGE", large)
    data = layer().SerializeToString()
    for length in [*range(1, 60), *range(len(data) - 80, len(data))]:
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(tg.Error, match=r"cut\.onnx: .*cut short"):
            tg.load(tmp_path / "cut.onnx")


DAMAGED = """(float[n, 4] x, int64[2] i, bool c) => (y) <float[4, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}> {
    a = MatMul(x, w)  b = Softmax<axis = 1>(a)  g = Gather<axis = 1>(b, i)  s = Shape(g)  r = Reshape(g, s)
    p, q = Split<axis = 1, num_outputs = 2>(r)
    y = If(c) <then_branch = t () => (u) { u = Transpose<perm = [0, 1]>(p) }, else_branch = e () => (v) { v = Neg(q) }>
}"""


def test_a_damaged_model_gives_an_error_or_a_result(tmp_path, seed):
    data, random = np.frombuffer(model(DAMAGED).SerializeToString(), np.uint8), np.random.default_rng(seed)
    for _ in range(12):
        damaged = data.copy()
        damaged[random.integers(1, len(data))] = random.choice([0, 1, 2, 3, 7, 97, 120, 255])
        (tmp_path / "model.onnx").write_bytes(damaged.tobytes())
        try:
            module = tg.load(tmp_path / "model.onnx")
            assert tg.parse(module.text(constants=True)) == module
            tg.compile(tg.check(module), "interpreter")(floats(2, 4), integers(0, 2), True)
        except tg.Error as error:
            assert error.location


def test_an_initialiser_that_is_also_an_input_is_a_default(tmp_path):
    tg.save(tg.load(layer(is_input=True)), tmp_path / "model.tg")
    program = tg.compile(tg.load(tmp_path / "model.tg"))
    assert_multiplies(program)
    assert_multiplies(program, -WEIGHTS, w=-WEIGHTS)
    with pytest.raises(tg.Error, match="there is no input %w"):
        assert_multiplies(tg.compile(tg.load(layer())), w=WEIGHTS)


def test_text_keeps_names_attributes_and_subgraphs():
    proto = model("""(float[n] x, bool c) => (float[n] y) {
        s = Shape(x)
        three = ConstantOfShape<value = float[1] {3.0}>(s)
        leaky = LeakyRelu<alpha = 3.0>(x)
        y = If(c) <then_branch = a () => (float[n] p) { p = Clip(leaky, "", high) },
                   else_branch = b () => (float[n] q) { q = Add(three, x) }>
    }""")
    proto.graph.initializer.append(numpy_helper.from_array(np.float32(0.25), "high"))
    proto.graph.node[-1].output[0] = proto.graph.output[0].name = "/blk.0/out:0"
    for module in tg.load(proto), tg.check(tg.load(proto)):
        again = tg.parse(module.text())
        assert again == module and again.entry.result.name == "/blk.0/out:0" and "alpha=3.0" in again.text()
        np.testing.assert_array_equal(tg.compile(again)(np.float32([-1, 1]), True), [-3, 0.25])


def test_nodes_may_be_out_of_order():
    proto = model("(float[2] x) => (float[2] z) { z = Abs(y)  y = Neg(x) }")
    assert_agrees(proto, (floats(2),))
    with pytest.raises(tg.Error, match="depends on itself"):
        tg.load(model("(float[2] x) => (z) { z = Abs(y)  y = Neg(z) }"))
    with pytest.raises(tg.Error, match=r"\(z\): the value y is used, but nothing defines it"):
        tg.load(model("(float[2] x) => (z) { z = Abs(y) }"))


def test_unknown_ops_are_shown_and_then_refused_together():
    graph = "(float[n] x) => (z) <float[n] a> { a = acme.Warp<by = 2>(x)  b = Relu(a)  c = Bogus(b)  z = acme.Weft(c) }"
    module = tg.check(tg.load(model(graph, domains=', "acme" : 1')))
    assert "%b: f32[n] = onnx.Relu(%a)" in module.text() and "acme.Weft" in tg.to_dot(module)
    assert [x.node.name for x in tg.find("onnx.Relu(acme.Warp(_, by=2))", module)] == ["b"]
    with pytest.raises(tg.Error, match=r"cannot run the op acme.Warp\n.*onnx.Bogus.*\n.*acme.Weft"):
        tg.compile(module)


def test_an_index_out_of_range_names_its_node(backend):
    proto = model("(float[5, 2] table, int64[n] ids) => (y) { y = Gather(table, ids) }")
    proto.graph.node[0].name = "/embeddings/Gather"
    program = tg.compile(tg.load(proto), backend)
    for wrong in 5, -6, 2**40:
        with pytest.raises(tg.Error, match=r"\(/embeddings/Gather\): an index is out of range for an axis of size 5"):
            program(floats(5, 2), integers(0, wrong, 1))
    np.testing.assert_array_equal(program(floats(5, 2), integers(-5, 4)), floats(5, 2)[[0, 4]])


def test_a_missing_extra_is_named(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    script = "import sys; sys.modules['onnx'] = None; from tensorglass_command import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "check", tmp_path / "model.onnx"], capture_output=True, text=True
    )
    assert done.returncode == 2 and "pip install 'tensorglass[onnx]'" in done.stderr


def test_the_standard_interface():
    x = floats(2, 40)
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    for inputs in [x], {"x": x}, x:
        np.testing.assert_allclose(onnx_backend.run_model(layer(), inputs)["y"], x @ WEIGHTS, atol=1e-5)
    (clipped,) = onnx_backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [x, np.float32(0)])
    np.testing.assert_array_equal(clipped, np.minimum(x, 0))
    (old,) = onnx_backend.run_node(helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0]), [x], opset_version=11)
    assert old.shape == (1, 2, 40)


@pytest.mark.parametrize("start", range(4))
def test_a_sample_of_the_standard_suite(start):
    outcomes = {name: onnx_suite.outcome(name) for name in list(onnx_suite.cases())[start * 11 :: 44]}
    assert {name: x for name, x in outcomes.items() if x[0] in ("wrong", "crashed")} == {}
    assert sum(kind == "passed" for kind, _ in outcomes.values()) >= 0.85 * len(outcomes)


def test_the_external_data_of_a_large_model_is_known_to_the_commands(tmp_path, monkeypatch):
    monkeypatch.setattr(tg.formats.onnx.reader, "LARGE", 1)
    assert external_data_files(str(saved_apart(tmp_path))) == [tmp_path / "weights.bin"]


def test_a_saturating_cast_rounds_a_double_once(backend):
    program = tg.compile(tg.load(model("(double[1] x) => (y) { y = Cast<to = 17>(x) }")), backend)
    assert program(np.array([1.0625 + 2**-40])).astype(float) == 1.125


@pytest.mark.parametrize(("name", "field"), [(b"first", "ValueInfoProto.name"), (b"inner", "NodeProto.")])
def test_a_name_that_is_not_utf_8_is_refused(tmp_path, name, field):
    data = model("(float[3] first) => (y) { inner = Neg(first) y = Abs(inner) }").SerializeToString()
    path = tmp_path / "model.onnx"
    path.write_bytes(data.replace(name, b"\xff" * len(name)))
    with pytest.raises(tg.Error, match=f"{field}.* is not UTF-8 text"):
        tg.load(path)
