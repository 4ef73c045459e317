"""The machine that code is compiled for, as plain data."""

from dataclasses import dataclass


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
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and not self.has("avx512vl") else 32
