"""Data sets, from files on disk to batches of pixels. Nothing here imports JAX."""
