"""Optimisation: the step, the optimiser, the starting weights, the batches and the loop."""
