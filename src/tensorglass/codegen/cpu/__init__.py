"""Machine code for this CPU, and the runtime that calls it."""
