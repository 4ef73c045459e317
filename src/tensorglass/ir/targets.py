"""The machine that code is compiled for, as plain data."""

from dataclasses import dataclass

_DOT_PAIRS = (
    ("sse2", 4, "llvm.x86.sse2.pmadd.wd"),
    ("avx2", 8, "llvm.x86.avx2.pmadd.wd"),
    ("avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512"),
)
"""The feature, the lanes and the name of each. With VNNI, LLVM fuses one and the addition after it into `vpdpwssd`."""


@dataclass(frozen=True)
class Target:
    """A processor as LLVM names it, and what follows from that for schedules."""

    triple: str
    cpu: str
    features: str
    """As LLVM writes them, such as `+avx2,+fma`."""

    def has(self, feature: str) -> bool:
        """Whether the processor has a feature, under LLVM's name for it, such as `avx2`."""
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        if self.has("avx512vl"):
            return 64
        return 32 if self.has("avx") else 16

    @property
    def panel_bytes(self) -> int:
        """The width of packed weights, and so of a register tile.

        Four vectors need the fewest loads for each product, if there are registers for six rows of them.
        Zen comes near its peak with two, and narrower panels are easier to share among threads.
        """
        is_zen = self.cpu.startswith("znver")
        vectors = 4 if self.registers > 16 and not is_zen else 2
        return vectors * self.vector_bytes

    @property
    def dot_pairs(self) -> dict[int, str]:
        """The intrinsics that multiply pairs of s16 and add each pair in s32, by the lanes of their result."""
        has_any = self.triple.startswith("x86_64")  # all of which have SSE2
        return {lanes: name for feature, lanes, name in _DOT_PAIRS if has_any and (lanes == 4 or self.has(feature))}

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and not self.has("avx512vl") else 32
