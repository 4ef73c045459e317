"""`reduce`: shrinking a failing program while it fails in the same way."""
