"""The study of docs/study.md, a stage at a time: `--config=study:STAGE`."""

from ml_collections import ConfigDict

from pib_jax import UserError
from pib_jax.config import default_config

RATE, STRENGTH = "train.learning_rate", "loss.strength"

QUICK = {
    "model.prompt_length": 10,
    "train.batch_size": 32,
    RATE: 0.01,
    "data.augment": "none",
    "data.balanced": False,
}
VPT, PIB, ROUTED = ({"method": method, **QUICK} for method in ("vpt", "pib", "pib_routed"))

METHODS = {
    "vpt": VPT,
    "vpt_slow": VPT | {RATE: 0.003},
    "linear": VPT | {"method": "linear"},
    "linear_slow": VPT | {"method": "linear", RATE: 0.003},
    "lora": VPT | {"method": "lora", RATE: 0.001},
    "lora_slow": VPT | {"method": "lora", RATE: 0.0003},
    "pib": PIB,
    "pib_tenth": PIB | {STRENGTH: 0.1},
    "routed": ROUTED,
    "routed_tenth": ROUTED | {STRENGTH: 0.1},
}
LADDER = {
    "vpt": VPT,
    "with_compression": PIB | {"loss.terms": ("compression",)},
    "with_sufficiency": PIB | {"loss.terms": ("compression", "sufficiency")},
    "pib": PIB,
    "routed": ROUTED,
}
GATES = {
    "vpt": VPT,
    "routed": ROUTED,
    "relative_gates": ROUTED | {"loss.gate_rule": "relative"},
    "held_out_gates": ROUTED | {"loss.gate_rule": "held_out"},
    "fixed_normaliser": ROUTED | {"loss.normalization": "fixed"},
}
LEVERS = {
    "vpt": VPT,
    "vpt_slow": VPT | {RATE: 0.003},
    "vpt_fast": VPT | {RATE: 0.03},
    "drop_path": VPT | {"model.drop_path": 0.1},
    "patch_prompts": VPT | {"model.prompt_init": "patches"},
    "long_prompts": VPT | {"model.prompt_length": 50},
    "probe_head": VPT | {"model.head_init": "probe", "train.rate_scale.head": 0.1},
    "slow_head": VPT | {"train.rate_scale.head": 0.1},
    "mean_token": VPT | {"model.mean_token": True},
    "balanced": VPT | {"data.balanced": True},
    "small_batch": VPT | {"train.batch_size": 16},
    "smoothing": VPT | {"loss.label_smoothing": 0.1},
    "d4": VPT | {"data.augment": "d4"},
}
FINAL = {"quick": ROUTED}
STAGES = {"methods": METHODS, "ladder": LADDER, "gates": GATES, "levers": LEVERS, "final": FINAL}


def get_config(stage: str) -> ConfigDict:
    if stage not in STAGES:
        raise UserError(f"The study has no stage {stage!r}. Choose from {', '.join(STAGES)}.")
    config = default_config()
    config.model.backbone = "dinov2_s14"
    config.data.image_size = 56
    config.train.epochs = 10
    config.train.select = "last"
    config.train.validate = "end"
    config.train.precision = "float32"
    config.suite.arms = STAGES[stage]
    config.suite.learning_rates = ()
    if stage == "final":
        config.suite.seeds = (11, 12, 13)
    else:
        config.data.folds = 2
        config.train.test = False
        config.suite.seeds = (0, 1)
    return config
