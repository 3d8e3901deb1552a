"""The starting point of the benchmarks' configs, and of the studies that run on them."""

from ml_collections import ConfigDict

from pib_jax.config.build import default_config
from pib_jax.errors import unknown_choice

FIRST_TASKS = {"vtab": "eurosat", "fgvc": "flowers", "hta": "dtd"}
"""What `train` runs when no task is named: each benchmark's smallest real-image download."""


def benchmark_config(benchmark: str, task: str = "") -> ConfigDict:
    """One task of `vtab`, `fgvc` or `hta`. Without a task, `suite` runs all of them."""
    if benchmark not in FIRST_TASKS:
        raise unknown_choice("benchmark", benchmark, FIRST_TASKS)
    config = default_config()
    config.data.source = f"{benchmark}/{task or FIRST_TASKS[benchmark]}"
    config.model.backbone = "vit_b16_in21k"
    if not task:
        config.suite.tasks = (benchmark,)
    return config
