"""Settings. A config file starts from `default_config()`; the other modules here are internal."""

from pib_jax.config.build import default_config

__all__ = ["default_config"]
