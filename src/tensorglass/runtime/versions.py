"""A model with symbolic sizes, and the few versions of it that are compiled for the sizes that it meets.

The first call gets a version for just its sizes, since many programs never see others. A call that no
version suits gets one for any sizes, except that those which are 1 stay so. After that, only sizes
that keep coming are worth a compilation, and each further one takes more of them.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Atom, Sizes
from tensorglass.runtime.native import NativeProgram
from tensorglass.runtime.programs import TypedProgram
from tensorglass.runtime.signature import Call, Signature
from tensorglass.system.forking import ForkSafeLock

_MOST_VERSIONS = 8
_MOST_COUNTED = 4096
Pattern = tuple[int | None, ...]
"""The value of each symbol that is fixed."""


class VersionedProgram(TypedProgram):
    def __init__(self, signature: Signature, compile: Callable[[Mapping[Atom, int]], TypedProgram]) -> None:
        super().__init__(signature)
        self.compile, self._lock = compile, ForkSafeLock()
        self._versions: dict[Pattern, TypedProgram] = {}
        self._calls = Counter[Pattern]()

    def run(self, call: Call) -> Any:
        program, own = self.version(call)
        try:
            return program.run(own)
        except Error:
            if len(own.sizes) == len(call.sizes) or isinstance(program, NativeProgram):
                raise
        return self._general().run(call)  # which can say which sizes are to blame

    def _general(self) -> TypedProgram:
        general = (None,) * len(self.signature.symbols)
        with self._lock:
            return self._versions.get(general) or self._versions[self._add(general)]

    def version(self, call: Call) -> tuple[TypedProgram, Call]:
        """Also returns the call, with only the sizes that the version leaves open."""
        exact: Pattern = tuple(call.sizes[symbol] for symbol in self.signature.symbols)
        if program := self._versions.get(exact):
            return program, Call(call.arguments, _NO_SIZES)
        with self._lock:
            pattern = self._pattern_for(exact)
        each = zip(self.signature.symbols, pattern, strict=True)
        return self._versions[pattern], Call(call.arguments, {x: call.sizes[x] for x, n in each if n is None})

    def _pattern_for(self, exact: Pattern) -> Pattern:
        ones, general = tuple(1 if n == 1 else None for n in exact), (None,) * len(exact)
        if len(self._calls) > _MOST_COUNTED:
            self._calls.clear()
        self._calls.update({exact, ones})
        suitable = [x for x in self._versions if all(fixed in (None, n) for fixed, n in zip(x, exact, strict=True))]
        best = min(suitable, key=lambda pattern: pattern.count(None), default=None)
        for pattern in (exact, ones) if len(self._versions) < _MOST_VERSIONS else ():
            if pattern == best:
                break
            is_hot = self._calls[pattern] >= max(3, 3 ** (len(self._versions) - 1))
            if is_hot or not self._versions or (best is None and pattern is ones and len(self._versions) < 3):
                try:
                    return self._add(pattern)
                except Error:  # the general version can say which sizes are to blame
                    return general if general in self._versions else self._add(general)
        return self._add(general) if best is None else best

    def _add(self, pattern: Pattern) -> Pattern:
        fixed = {symbol: n for symbol, n in zip(self.signature.symbols, pattern, strict=True) if n is not None}
        self._versions[pattern] = self.compile(fixed)
        return pattern


_NO_SIZES: Sizes = {}
