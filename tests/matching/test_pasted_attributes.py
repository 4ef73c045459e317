"""Any attribute that is pasted from a dump into a pattern matches its node, and no node where it differs."""

import subprocess
import sys

import pytest
from pasted_attributes import examples_in, faults_in
from support import EXAMPLES

import tensorglass as tg
from tensorglass import patterns as p

# The number of devices is fixed when JAX starts, so this needs a process of its own.
SHARDED = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 8)
mesh = Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("a", "b"))

def collectives(x):
    x = jax.lax.psum(x, "a") + jax.lax.psum(x, "b") + jax.lax.ppermute(x, "a", [(0, 1), (1, 2)])
    return jax.lax.all_gather(x, "b").sum(0)

def step(state):
    x = state["x"]
    y = jax.shard_map(collectives, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))(x @ x.T)
    y = jax.lax.fori_loop(0, 3, lambda i, y: jnp.cumsum(jnp.pad(y, 1)[2:, :-2], 1), y)
    return jnp.sort(y, 0), y.sum(0)

x = jax.ShapeDtypeStruct((8, 8), "float32", sharding=NamedSharding(mesh, P("a", "b")))
lowered = jax.jit(step).lower({"x": x})
print(lowered.as_text("hlo"), lowered.compile().as_text(), sep="\\n")
"""

SPELLINGS = r"""
all-reduce replica_groups {} ; {{0,1},{2,3}} ; {{0,1,2,3}} ; {{0,2},{1,3}} ; {{0}, {1,2}, {3}}
all-reduce replica_groups [2,2]<=[4] ; [2,2]<=[2,2]T(1,0)
all-gather replica_groups mesh['a'=2] {'a'} ; mesh['b'=2] {'b'}
copy sharding {replicated} ; {manual} ; {maximal device=0} ; {maximal device=1}
copy sharding {devices=[2,1]0,1} ; {devices=[2,1]1,0}
copy sharding {devices=[2,1]<=[2]} ; {devices=[2,1]<=[2] last_tile_dim_replicate} ; {{manual}, /*index=1*/{replicated}}
copy control-predecessors {%x} ; {%x, %v0}
copy metadata {} ; {op_name="a" source_line=1} ; {op_name="a" source_line=10} ; {op_name="a source_line=1"}
copy metadata {op_name="w[\'k\']"} ; {op_name="w[k]"} ; {op_name="$a | _ # ..."} ; {op_name="a  b"} ; {op_name="a b"}
copy frontend_attributes {a="1"} ; {a="2"} ; {b={"a":1}} ; {a="x\"y"} ; {a="x\\y"} ; {a="gr\303\266"}
copy backend_config {"n":"4"} ; {"n":"5"} ; {"n":["4"],"m":{}} ; "{\"n\":6}" ; "" ; "\001\n" ; "\\001\\n"
copy fraction 1e-05 ; 0.5 ; -0.5 ; 2 ; inf ; nan
custom-call operand_layout_constraints {f32[2]{0}} ; {f32[3]{0}} ; {f32[2]}
custom-call operand_layout_constraints {f32[2]{0:T(128)}, s32[]} ; {(f32[], f32[?])}
custom-call output_to_operand_aliasing {{0}: (0, {})} ; {{0}: (1, {})} ; {{}: (0, {1})}
custom-call literal s32[] 1 ; s32[] 2 ; f32[2] {1, 2} ; f32[99] {...} ; (f32[] 1, s32[] 2) ; ()
custom-call window {size=3} ; {size=3x3}
reduce-window window {} ; {size=3} ; {size=4} ; {size=3 stride=2} ; {size=3x3 pad=0_1x-1_1} ; {size=3x3 pad=0_1x1_1}
pad padding 0_1 ; 1_0 ; 0_1_2 ; -1_0x0_2
slice slice {[0:2]} ; {[0:2:2]} ; {[0:2], [1:2]} ; {}
convolution dim_labels b0f_0io->b0f ; b0f_0oi->b0f ; b?f_?io->b?f
dot operand_precision {highest,default} ; {default,highest}
"""


def test_spellings():
    rows = (line.split(" ", 2) for line in SPELLINGS.strip().split("\n"))
    nodes = [f"{op}(x), {name}={value}" for op, name, values in rows for value in values.split(" ; ")]
    body = "".join(f"  v{number} = f32[] {node}\n" for number, node in enumerate(nodes))
    examples = examples_in(f"ENTRY e {{\n  x = f32[] parameter(0)\n{body}}}")
    assert sum(map(len, examples.values())) == len(nodes)
    assert list(faults_in(examples)) == []


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.hlo")), ids=lambda path: path.name)
def test_the_examples(path):
    examples = examples_in(path.read_text())
    assert examples and list(faults_in(examples)) == []


def test_a_sharded_program_from_jax():
    examples = examples_in(subprocess.check_output([sys.executable, "-c", SHARDED], text=True))
    assert {"replica_groups", "source_target_pairs", "sharding", "backend_config"} <= {name for _, name in examples}
    assert list(faults_in(examples)) == []


MODULE = tg.parse(r"""ENTRY e {
  x = f32[4] parameter(0), metadata={op_name="w[\'k\']" source_line=3}
  pairs = f32[4] all-reduce(x), replica_groups={{0,1},{2,3}}, channel_id=1, backend_config={"a":{"n":1},"n":[2,3]}
  whole = f32[4] all-reduce(x), replica_groups={{0,1,2,3}}, metadata={op_name="a source_line=3"}
  pooled = f32[2] reduce-window(x, x), window={size=3 pad=0_0}
}""")


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("all-reduce(parameter, replica_groups={{0, 1}, {2, 3}}, channel_id=1)", "pairs"),
        ("all-reduce(replica_groups={{_, _}, ...})", "pairs"),
        ("_(backend_config={n=[2, _]})", "pairs"),
        ("_(metadata={source_line=3})", "x"),
        ("attribute(window, {size=3  pad=0_0})", "pooled"),
        (p.all_reduce(replica_groups=[[0, 1, 2, 3]]), "whole"),
        (p.all_reduce(replica_groups="{{0,1,2,3}}"), "whole"),
        (p.attribute("metadata", {"op_name": "w['k']"}), "x"),
        (p.reduce_window(window=p.hlo("{size=3 pad=0_0}")), "pooled"),
    ],
    ids=str,
)
def test_patterns_look_inside_the_text_of_a_dump(pattern, name):
    assert [match.node.name for match in tg.find(pattern, MODULE)] == [name]


@pytest.mark.parametrize(
    "text", ["reduce(dimensions={0 1})", "_(sharding={$a b})", "_(groups={0, 1)", "pad(padding=0_)"]
)
def test_a_typing_mistake_is_still_an_error(text):
    with pytest.raises(tg.Error):
        p.parse(text)
