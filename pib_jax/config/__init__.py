"""Settings. A config file starts from one of these two; the modules here are internal."""

from pib_jax.config.benchmarks import benchmark_config
from pib_jax.config.build import default_config

__all__ = ["benchmark_config", "default_config"]
