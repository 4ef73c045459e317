"""Draws docs/images/speed.png from the figures of the last whole run of benchmarks/speed.py."""

import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "onnx": ("ONNX models, against the faster of ONNX Runtime and OpenVINO", "#4f46e5"),
    "torch.compile": ("torch.compile, against Inductor with freezing", "#ea580c"),
    "decoding": ("Decoding, against ONNX Runtime", "#0d9488"),
    "jax": ("JAX programs, against XLA", "#64748b"),
}

measured = json.loads((ROOT / "build/speed.json").read_text())
rows = [row for row in measured if row["section"] in SECTIONS]
figure = Figure((8, 1.4 + 0.22 * len(rows)), 110, layout="constrained")
axes = figure.subplots()
for section, (title, colour) in SECTIONS.items():
    own = {at: row for at, row in enumerate(rows) if row["section"] == section}
    axes.barh(list(own), [row["speedup"] - 1 for row in own.values()], left=1, color=colour, label=title)
    for at, row in own.items():
        axes.plot(row["spread"], [at, at], color="black", linewidth=1)
        axes.text(max(1, row["spread"][1]) * 1.04, at, f"{row['speedup']:.2f}", va="center", fontsize=8)
axes.axvline(1, color="black", linewidth=0.8)
axes.set_xscale("log")
axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16, 32, 64], [f"{x:g}" for x in ticks])
axes.minorticks_off()
axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
axes.set(
    ylim=(len(rows) - 0.4, -0.6),
    xlabel="Times as fast as the peer. Left of 1 is a loss. Lines span the middle half of the rounds.",
)
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="upper right", frameon=False, fontsize=8)
figure.savefig(ROOT / "docs/images/speed.png")
