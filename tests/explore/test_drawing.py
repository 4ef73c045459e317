"""Drawings, read back from the SVG that Graphviz makes of them."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from support import EXAMPLES
from viewed_programs import AWKWARD_NAMES, LAYER, UNRUNNABLE, chain, spelled_out, with_names

import tensorglass as tg
from tensorglass.explore.drawing.dot import render
from tensorglass_command import main

SVG = "{http://www.w3.org/2000/svg}"


class Drawing:
    """Each box is known by its lines of text, joined by bars."""

    def __init__(self, svg):
        self.root = ElementTree.fromstring(svg)
        self.boxes, edges, texts = [], [], {}
        for group in sorted(self.root.iter(f"{SVG}g"), key=lambda x: int(re.sub(r"\D", "", x.get("id")))):
            kind, title = group.get("class", "").split(), group.findtext(f"{SVG}title")
            if kind[:1] == ["node"]:
                texts[title] = "|".join(x.text for x in group.iter(f"{SVG}text")).replace("\xa0", " ")
                self.boxes.append((kind[1], texts[title], next((x.get("fill") for x in group if x.get("fill")), None)))
            elif kind == ["edge"]:
                edges.append([end.partition(":")[0] for end in title.split("->")])
        self.edges = {tuple(texts[end].partition("|")[0] for end in edge) for edge in edges}

    def of_kind(self, *kinds):
        return [text for kind, text, _ in self.boxes if kind in kinds]

    def names(self):
        return [text.partition("|")[0] for text in self.of_kind("input", "value", "output", "dead")]

    def value(self, name):
        (found,) = (text for _, text, _ in self.boxes if text.partition("|")[0] == name)
        return found

    def fills(self, kind):
        return [fill for other, _, fill in self.boxes if other == kind]


def drawn(module, *arguments, **options):
    module = tg.parse(module) if isinstance(module, str) else module
    return Drawing(render(tg.to_dot(module, *arguments, threads=2, **options), "svg"))


@pytest.fixture
def draw(tmp_path):
    def command(text, *arguments, output="out.svg"):
        result = CliRunner().invoke(main, ["draw", "-", "-o", str(tmp_path / output), *arguments], input=text)
        return Drawing((tmp_path / output).read_bytes()) if result.exit_code == 0 else result

    return command


def test_compute_has_only_the_flow_of_data():
    drawing = drawn(LAYER, "compute")
    assert drawing.of_kind("input") == ["%x|f32[64, 128]", "%w|f32[128, 32]", "%v|f32[32, 16]"]
    assert drawing.of_kind("op") == ["dot", "multiply", "reshape", "reshape", "tanh", "dot"]
    assert drawing.of_kind("output") == ["%y|f32[64, 16]"]  # a type that the text leaves to inference
    assert {("%x", "dot"), ("dot", "%product"), ("%product", "multiply"), ("0.5", "multiply")} <= drawing.edges
    assert len({drawing.fills(kind)[0] for kind in ("input", "op", "value", "output")}) == 4


def test_basic_is_the_default_and_adds_axes_and_kernels():
    drawing = drawn(LAYER)
    assert drawing.boxes == drawn(LAYER, "basic").boxes
    assert drawing.value("%x") == "%x|f32[64, 128]|64|128"
    assert {"128 reduced", "@dot_kernel"} <= set(drawing.value("%product").split("|"))
    assert drawing.value("%scaled").endswith("|inside @dot_kernel")
    assert drawing.of_kind("op", "scalar") == drawn(LAYER, "compute").of_kind("op", "scalar")


def test_explicit_adds_names_and_attributes():
    softmax = tg.load(EXAMPLES / "softmax.tg")
    drawing = drawn(softmax, "explicit")
    assert drawing.of_kind("scalar") == ["%lowest = -inf", "%zero = 0.0"]
    assert (drawing.of_kind("size"), drawn(softmax).of_kind("size")) == (["size rows", "size n"], [])
    assert "reduce|dimensions=[1]|to_apply=@max" in drawing.of_kind("op")
    assert "|row: rows|parallel|k0: n reduced|vector|" in drawing.value("%peak")


def test_verbose_adds_every_value_and_what_is_dead():
    verbose, explicit = drawn(LAYER, "verbose"), drawn(LAYER, "explicit")
    assert set(verbose.names()) - set(explicit.names()) == {"%half", "%halves", "%unused"}
    assert verbose.of_kind("dead") == [verbose.value("%unused")]
    assert "maximum" in drawn(tg.load(EXAMPLES / "softmax.tg"), "verbose").of_kind("op")  # from a callee


def test_colour_maps():
    module = tg.parse(LAYER)
    plain = drawn(module, "compute").fills("op")[0]

    def fills(colors):
        return drawn(module, "compute", colors=colors).fills("op")

    assert fills({"hidden": "#ffcc00", module.entry.result: "red"}) == [*[plain] * 4, "#ffcc00", "red"]
    dot, multiply, reshape, other_reshape, tanh, other_dot = fills(lambda node: node.op != "tanh" and node.op)
    assert (dot, reshape, tanh) == (other_dot, other_reshape, plain)
    assert len({dot, multiply, reshape, tanh}) == 4
    assert fills({"%hidden": "red"}) == fills({"hidden": "red"}) != fills({})
    assert fills({"y": '"]; not a colour'})[-1].startswith("#")


def test_colours_by_kernel_and_by_match(draw):
    plain = draw(LAYER).fills("op")[0]
    first, multiply, *_, tanh, second = draw(LAYER, "--color", "kernels").fills("op")
    assert first == multiply == tanh
    assert len({first, second, plain}) == 3
    assert [x != plain for x in draw(LAYER, "--color", "dot(tanh(_), _)").fills("op")] == [*[False] * 5, True]


def test_around_a_node():
    module = tg.parse(chain(400))
    drawing = drawn(module, "compute", around="%v200")
    assert drawing.names() == [f"%v{at}" for at in range(192, 208)]
    assert drawing.of_kind("more") == ["1 more operand", "1 more user"]
    assert drawn(module, "compute", around=module.entry.nodes[200]).boxes == drawing.boxes


def test_around_a_node_with_very_many_neighbours():
    names = [f"%u{at}" for at in range(500)]
    users = "\n".join(f"{name} = sine(%x)" for name in names)
    text = f"def @main(%x: f32[4]) {{\n{users}\n%all = tuple({', '.join(names)})\nreturn %all}}"
    assert "488 more users" in drawn(text, "compute", around="x").of_kind("more")
    assert "488 more operands" in drawn(text, "compute", around="all").of_kind("more")


def test_a_large_graph_is_folded_by_scope():
    drawing = drawn(chain(150, ["embed", "attend", "project"]), colors={"v75": "red"})
    assert drawing.of_kind("group")[1:] == [
        "attend|50 nodes: sine|such as %v51",
        "project|50 nodes: sine|such as %v101",
    ]
    assert drawing.edges == {("embed", "attend"), ("attend", "project")}
    assert [fill == "red" for fill in drawing.fills("group")] == [False, True, False]


def test_without_scopes_it_is_folded_into_a_few_parts_that_hold_every_node():
    groups = drawn(chain(3000), "verbose").of_kind("group")
    assert 1 < len(groups) < 30
    assert sum(int(text.split("|")[1].split()[0]) for text in groups) == 3001


@pytest.mark.parametrize("name", ["reduce_kernel", "%weights"])
def test_transforms(name):
    drawing = drawn(tg.load(EXAMPLES / "softmax.tg"), transforms=name)
    assert drawing.of_kind("root")[:2] == ["root axes|row: rows", "root axes|k0: n|reduced"]
    assert drawing.of_kind("loop")[0].startswith("loops, outermost first|for rowo|parallel(")
    inner = next(text for text in drawing.of_kind("axis") if text.startswith("rowi: "))
    assert (f"split by {inner.removeprefix('rowi: ')}", inner) in drawing.edges


def test_transforms_show_merges():
    drawing = drawn("def @main(%x: f32[3, 1000]) {\n%y = negate(%x)\nreturn %y}", transforms="y")
    assert {("root axes", "merge"), ("merge", "i0_i1: 3000")} <= drawing.edges


def test_a_later_stage(draw):
    assert draw(LAYER, "--stage", "simplified").of_kind("op") == ["dot", "multiply", "tanh", "dot"]
    assert draw(LAYER, "--stage", "kernels").of_kind("op") == ["launch", "launch"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [(UNRUNNABLE, "__cublas$gemm"), (LAYER.replace("%x: f32[64, 128]", "%x: f32[64, 7]"), "type error")],
    ids=["unrunnable", "wrong"],
)
def test_a_program_that_cannot_be_compiled_keeps_its_compute_graph(text, reason):
    drawing, compute = drawn(text), drawn(text, "compute")
    assert (drawing.edges, compute.of_kind("note")) == (compute.edges, [])
    assert reason in drawing.of_kind("note")[0].replace("|", " ")


@pytest.mark.parametrize("detail", ["compute", "basic", "explicit", "verbose"])
def test_closures_recursion_and_data_types(detail):
    assert drawn(tg.load(EXAMPLES / "lists.tg"), detail).of_kind("output")[0].startswith("%sum|f32[n]")


def test_notebooks():
    svg = tg.parse(LAYER)._repr_svg_()
    assert svg.startswith("<svg")
    assert Drawing(svg).boxes == drawn(LAYER, "compute").boxes


def test_png_needs_no_graphviz_and_prints_nothing(tmp_path):
    command = [sys.executable, "-m", "tensorglass", "draw", EXAMPLES / "softmax.tg", "-o", tmp_path / "a.PNG"]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, env={"PATH": ""}) == b""
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG\r\n")


def test_dot_goes_to_a_file_or_to_standard_output(tmp_path):
    def printed(output):
        return CliRunner().invoke(main, ["draw", "-", "-o", output], input=LAYER).stdout

    assert printed(str(tmp_path / "a.dot")) == ""
    assert printed("-") == (tmp_path / "a.dot").read_text() == tg.to_dot(tg.parse(LAYER))


@pytest.mark.parametrize(
    ("arguments", "output", "message"),
    [
        ([], "out.pdf", "must end in .dot, .svg or .png"),
        (["--around", "hiden"], "out.svg", "there is no node hiden; is it %hidden?"),
        (["--transforms", "nothing"], "out.svg", "its kernels are dot_kernel, dot_kernel_1"),
        (["--transforms", "y", "--around", "y"], "out.svg", "neither --around nor --color"),
        (["--color", "add("], "out.svg", "error"),
        ([], "missing/out.svg", "out.svg"),
    ],
)
def test_mistakes_on_the_command_line(draw, tmp_path, arguments, output, message):
    result = draw(LAYER, *arguments, output=output)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.output


@pytest.mark.parametrize(
    "options",
    [
        {"detail": "all"},
        {"colors": ["red"]},
        {"colors": {"hiden": "red"}},
        {"colors": {3: "red"}},
        {"colors": {tg.parse(LAYER).entry.result: "red"}},
        {"around": tg.parse(LAYER).entry.result},
        {"around": 3},
        {"transforms": "y", "around": "y"},
    ],
    ids=str,
)
def test_mistakes_in_python(options):
    with pytest.raises(tg.Error):
        tg.to_dot(tg.parse(LAYER), **options)


@pytest.mark.parametrize("name", AWKWARD_NAMES, ids=ascii)
def test_names_stay_text(name):
    module, plain, shown = tg.parse(with_names(name)), tg.parse(with_names("a")), spelled_out(name)
    for options, same in ({}, {}), ({"around": name}, {"around": "a"}), ({"transforms": name}, {"transforms": "a"}):
        assert tg.to_dot(module, "verbose", **options).replace("\n", "").isprintable()
        drawing = drawn(module, "verbose", **options)
        assert [kind for kind, *_ in drawing.boxes] == [kind for kind, *_ in drawn(plain, "verbose", **same).boxes]
        assert any(f"%{shown}" in x.text.replace("\xa0", " ") for x in drawing.root.iter(f"{SVG}text"))
        tags = {x.tag.removeprefix(SVG) for x in drawing.root.iter()}
        assert tags <= {"svg", "g", "title", "text", "path", "polygon", "polyline"}
