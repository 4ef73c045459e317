"""Memory planning: the order of launches, in-place updates, and the layout of the arena."""
