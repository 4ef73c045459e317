"""Letting a caller allocate the outputs of native code, so that they lie in its own memory without a copy."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

Allocator = Callable[[Sequence[int], np.dtype[np.generic], int], Any]
"""A function from a shape, a dtype and a length in bytes to a new row-major array on the code's device."""

output_allocator: ContextVar[Allocator | None] = ContextVar("output_allocator", default=None)
"""The allocator for the call in progress. If there is none, the back end uses its own."""
