"""How good a model is: scores, the linear probe, the summary and the score page."""
