"""`diff`: comparing two programs by structure."""
