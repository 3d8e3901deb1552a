"""From what a user asked for to a finished run, and from a finished run back to a model."""
