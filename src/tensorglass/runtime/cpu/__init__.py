"""Running executables on this processor."""
