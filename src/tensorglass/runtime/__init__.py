"""Running compiled code: signatures, dispatch, the cache, threads and devices."""
