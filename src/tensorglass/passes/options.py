"""Everything besides the module that decides what the compiler makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tensorglass.ir.targets import Target
from tensorglass.matching.rules import Rule


@dataclass(frozen=True, eq=False)
class Options:
    """The options of one compilation, which every pass can see. `compiler.options_for` makes them from a user's."""

    backend: str
    threads: int
    target: Target
    bind: Mapping[str, Any] = field(default_factory=dict)
    """Values for some parameters of the entry, by name. They are our own copies."""
    donate: Sequence[str | int] = ()
    rules: Sequence[Rule] = ()
    """The user's own rewrite rules."""
    schedules: Mapping[str, Any] = field(default_factory=dict)
    """The user's own `Schedule` for some kernels, by the name of the kernel or of a node in it."""
    fast_math: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Values for some symbolic sizes of the inputs, by name."""

    def cache_key(self) -> str | None:
        """Text that differs whenever an option does. It is made from all fields, so a new one cannot be forgotten.

        It is None if there are rules: they are Python functions, and nothing tells whether one has changed.
        """
        if self.rules:
            return None
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values["bind"] = sorted(self.bind)  # the values are constants of the module, which the cache hashes too
        return repr(values)
