"""One module per command, each with `add_arguments(parser)` and `run(args) -> exit status`.

A command imports JAX and other slow packages inside `run`, so that `--help` is quick.
"""
