"""`stats`: FLOPs, bytes moved and peak memory."""
