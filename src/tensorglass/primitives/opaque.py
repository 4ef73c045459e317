"""The ops of HLO that have no record. Knowing their names tells them from a misspelt op."""

_SPLIT_COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "reduce-scatter",
)
_ASYNCHRONOUS = (
    *_SPLIT_COLLECTIVES,
    *("async", "call", "copy", "custom-call", "dynamic-slice", "dynamic-update-slice", "fusion", "slice"),
)
"""The ops that XLA may split into a start, updates and a done."""

COLLECTIVES = (*_SPLIT_COLLECTIVES, "ragged-all-to-all", "send", "recv")
OPAQUE_OPS = (
    *COLLECTIVES,
    *(f"{name}-{step}" for name in _ASYNCHRONOUS for step in ("start", "update", "done")),
    *("send-done", "recv-done", "infeed", "outfeed", "custom-call", "dynamic-reshape", "set-dimension-size"),
    *("ragged-dot", "rng", "rng-get-and-update-state", "scan", "stochastic-convert"),
)
EFFECTS = {"infeed", "outfeed", "send", "recv", "send-done", "recv-done", "rng", "rng-get-and-update-state"}
"""The ops with side effects, which matter even if nothing uses their results."""
