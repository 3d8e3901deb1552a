"""Published methods, written against the hooks of `pib_jax.extend` and nothing else.

Each file also works as a user's own extension, once a line there adds its parts under new names.
"""
