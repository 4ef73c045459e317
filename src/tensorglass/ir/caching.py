"""A `cached_property` that takes no lock.

Python 3.11's has one lock for all objects of a class. Sizes refer to one another through several such properties, so
two threads that compile at once could deadlock.
"""

import sys
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute):
            self._compute = compute
            self._name = compute.__name__
            self.__doc__ = compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            # Threads that race may each compute a value, but all get the one that was stored first.
            return instance.__dict__.setdefault(self._name, self._compute(instance))
