"""Writing programs in Python: the builder, the lazy tensor, and the terms that users' rules build with."""
