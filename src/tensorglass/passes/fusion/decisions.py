"""The record of what fusion decided for one edge."""

from dataclasses import dataclass

from tensorglass.ir.errors import Refusal
from tensorglass.ir.nodes import Node


@dataclass(frozen=True)
class Decision:
    """Whether a producer was fused into a consumer. A consumer that is computed in several kernels has one in each."""

    producer: Node
    consumer: Node
    kernel: str
    """The name of the consumer's fused function."""
    refusal: Refusal | None
    """Why the producer is in another kernel, or None if the two were fused."""
