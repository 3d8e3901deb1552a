"""Diagnostics of finished runs: what each layer keeps, where attention goes, and robustness."""
