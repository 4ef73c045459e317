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
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512vl") else 32 if self.has("avx") else 16

    @property
    def panel_bytes(self) -> int:
        """The width of packed weights, and so of a register tile.

        Four vectors need the fewest loads for each product, if there are registers for six rows of them.
        Zen comes near its peak with two, and narrower panels are easier to share among threads.
        """
        return self.vector_bytes * (4 if self.registers > 16 and not self.cpu.startswith("znver") else 2)

    @property
    def registers(self) -> int:
        """How many vectors it can hold."""
        return 16 if self.is_x86 and not self.has("avx512vl") else 32
