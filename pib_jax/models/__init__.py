"""Frozen Flax backbones with prompt slots, and the importers of their weights."""
