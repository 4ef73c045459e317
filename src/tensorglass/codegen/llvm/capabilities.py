"""What the shared emitter needs to know about a target. Each back end supplies its own answers."""

from dataclasses import dataclass

from tensorglass.ir.targets import DotInstruction


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The features of a target that change which LLVM IR is written for a kernel."""

    has_libm: bool
    """Whether code can call the C maths library. If not, portable expansions take its place."""
    has_masked_memory_ops: bool
    """Whether contiguous vector loads and stores take a mask. If not, they become gathers and scatters."""
    has_fast_64_bit_indices: bool
    """Whether scalar index arithmetic is as quick in 64 bits as in 32. If not, it is narrowed where it fits."""
    has_half_conversion: bool = False
    """Whether an instruction widens f16 to f32. If not, integer arithmetic on the bits does."""
    dot_instructions: tuple[DotInstruction, ...] = ()
    """What the op `dot-words` may become, the best first."""
