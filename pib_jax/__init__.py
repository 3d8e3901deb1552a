"""Prompted Information Bottlenecks: adapt a frozen vision transformer to a new task."""

__version__ = "0.1.0"
