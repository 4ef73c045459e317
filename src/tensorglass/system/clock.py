"""The monotonic clock that native code reads, as LLVM IR."""

import time

IS_AVAILABLE = hasattr(time, "CLOCK_MONOTONIC")
"""Whether the C library is POSIX's. Native code calls its `clock_gettime` and `sched_yield`."""


def nanoseconds_function() -> str:
    """The definition of `i64 @nanoseconds()`, which reads a monotonic clock."""
    clock_id = time.CLOCK_MONOTONIC if IS_AVAILABLE else 0
    return f"""\
declare i32 @clock_gettime(i32, ptr)

define internal i64 @nanoseconds() {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {clock_id}, ptr %time)
  %fraction_at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction_at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}}"""
