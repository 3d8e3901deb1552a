"""Finds, reads and converts checkpoints."""
