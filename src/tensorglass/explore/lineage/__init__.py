"""Following nodes through the compiler by their origins, for `why`, `draw` and `report`."""
