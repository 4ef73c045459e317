"""The machine that code is compiled for, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DotInstruction:
    """An instruction that multiplies the fields of each 32-bit word of two vectors, and sums them within the word."""

    name: str
    lhs: str
    rhs: str
    """What the fields of each side are."""
    features: tuple[str, ...]
    """Any one of these provides it."""
    lanes: int
    intrinsic: str
    accumulates: bool = True
    """Whether it takes the sum so far as its first operand."""
    widening: str = ""
    """For one that sums pairs into s16 and so may saturate: the intrinsic that adds two of those in s32."""

    def computes(self, lhs: str, rhs: str, saturates: bool = False) -> bool:
        """Whether it gives what `dot-words` does for these fields. A u4 suits either sign, and never saturates."""
        if lhs == "u4":
            return self.lhs in ("u8", "s8") and rhs == self.rhs
        return (lhs, rhs, saturates) == (self.lhs, self.rhs, bool(self.widening))


_X86, _AVX512 = "llvm.x86.", "llvm.x86.avx512."
_PMADDWD = {16: _AVX512 + "pmaddw.d.512", 8: _X86 + "avx2.pmadd.wd", 4: _X86 + "sse2.pmadd.wd"}
_VNNI = "avx512vnni", "avxvnni"
DOT_INSTRUCTIONS = (
    DotInstruction("vpdpbusd", "u8", "s8", _VNNI[:1], 16, _AVX512 + "vpdpbusd.512"),
    DotInstruction("vpdpbusd", "u8", "s8", _VNNI, 8, _AVX512 + "vpdpbusd.256"),
    DotInstruction("vpdpbusd", "u8", "s8", _VNNI, 4, _AVX512 + "vpdpbusd.128"),
    DotInstruction("pmaddubsw", "u8", "s8", ("avx512bw",), 16, _AVX512 + "pmaddubs.w.512", False, _PMADDWD[16]),
    DotInstruction("pmaddubsw", "u8", "s8", ("avx2",), 8, _X86 + "avx2.pmadd.ub.sw", False, _PMADDWD[8]),
    DotInstruction("pmaddubsw", "u8", "s8", ("ssse3",), 4, _X86 + "ssse3.pmadd.ub.sw.128", False, _PMADDWD[4]),
    # With VNNI, LLVM fuses one of these and the addition after it into `vpdpwssd`.
    DotInstruction("pmaddwd", "s16", "s16", ("avx512bw",), 16, _PMADDWD[16], False),
    DotInstruction("pmaddwd", "s16", "s16", ("avx2",), 8, _PMADDWD[8], False),
    DotInstruction("pmaddwd", "s16", "s16", ("sse2",), 4, _PMADDWD[4], False),
    DotInstruction("vdpbf16ps", "bf16", "bf16", ("avx512bf16",), 16, _X86 + "avx512bf16.dpbf16ps.512"),
    DotInstruction("vdpbf16ps", "bf16", "bf16", ("avx512bf16",), 8, _X86 + "avx512bf16.dpbf16ps.256"),
    DotInstruction("sdot", "s8", "s8", ("dotprod",), 4, "llvm.aarch64.neon.sdot.v4i32.v16i8"),
)
"""The best come first."""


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
    def dot_instructions(self) -> tuple[DotInstruction, ...]:
        """Those that it has, the best first."""
        features = {*self.features.split(","), *(["+sse2"] if self.triple.startswith("x86_64") else [])}
        return tuple(each for each in DOT_INSTRUCTIONS if any(f"+{name}" in features for name in each.features))

    def has_dot(self, lhs: str, rhs: str, saturates: bool = False) -> bool:
        """Whether one of its dot-product instructions takes words of these fields, in either order."""
        orders = (lhs, rhs), (rhs, lhs)
        return any(each.computes(*order, saturates) for each in self.dot_instructions for order in orders)

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and not self.has("avx512vl") else 32
