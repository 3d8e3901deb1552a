"""Small studies of PIB and the `tuned` recipe, a stage at a time: `--config=study:STAGE`."""

from ml_collections import ConfigDict

from pib_jax import UserError
from pib_jax.config import default_config

RATE, HEAD, STRENGTH = "train.learning_rate", "train.rate_scale.head", "loss.strength"

QUICK = {
    "method": "vpt",
    "model.prompt_length": 10,
    "train.batch_size": 32,
    RATE: 0.01,
    "data.augment": "none",
    "data.balanced": False,
}
CENTRED = QUICK | {HEAD: 0.1, "train.centre_head": True}
VPT = CENTRED | {"model.prompt_init": "patches"}
PIB, ROUTED = VPT | {"method": "pib"}, VPT | {"method": "pib_routed"}

START = {
    "quick_vpt": QUICK,
    "quick_linear": QUICK | {"method": "linear"},
    "quick_linear_slower": QUICK | {"method": "linear", RATE: 0.003},
    "quick_slower": QUICK | {RATE: 0.003},
    "quick_slow_head": QUICK | {HEAD: 0.1},
    "quick_centred": CENTRED,
    "vpt": VPT,
}
QUICK_OPTIONS = {
    "quick_vpt": QUICK,
    "quick_patches": QUICK | {"model.prompt_init": "patches"},
    "quick_one_prompt": QUICK | {"model.prompt_length": 1},
    "quick_probe_head": QUICK | {"model.head_init": "probe", HEAD: 0.1},
    "quick_mean_token": QUICK | {"model.mean_token": True},
    "quick_d4": QUICK | {"data.augment": "d4"},
}
METHODS = {
    "vpt": VPT,
    "faster": VPT | {RATE: 0.03},
    "linear": CENTRED | {"method": "linear"},
    "linear_faster": CENTRED | {"method": "linear", RATE: 0.03},
    "lora": CENTRED | {"method": "lora", RATE: 0.001, HEAD: 1.0},
    "lora_slower": CENTRED | {"method": "lora", RATE: 0.0003, HEAD: 1.0},
    "lora_faster": CENTRED | {"method": "lora", RATE: 0.003, HEAD: 0.3},
    "pib": PIB,
    "pib_tenth": PIB | {STRENGTH: 0.1},
    "routed": ROUTED,
    "routed_tenth": ROUTED | {STRENGTH: 0.1},
}
GENTLE_PIB, GENTLE_ROUTED = METHODS["pib_tenth"], METHODS["routed_tenth"]
REPEAT = {name: METHODS[name] for name in ("vpt", "pib", "pib_tenth", "routed", "routed_tenth")}
LADDER = {
    "vpt": VPT,
    "with_compression": GENTLE_PIB | {"loss.terms": ("compression",)},
    "with_sufficiency": GENTLE_PIB | {"loss.terms": ("compression", "sufficiency")},
    "pib_tenth": GENTLE_PIB,
    "routed_tenth": GENTLE_ROUTED,
}
GATES = {
    "routed_tenth": GENTLE_ROUTED,
    "relative_gates": GENTLE_ROUTED | {"loss.gate_rule": "relative"},
    "held_out_gates": GENTLE_ROUTED | {"loss.gate_rule": "held_out"},
    "fixed_normaliser": GENTLE_ROUTED | {"loss.normalization": "fixed"},
}
OPTIONS = {
    "vpt": VPT,
    "faster": VPT | {RATE: 0.03},
    "slower": VPT | {RATE: 0.003, HEAD: 0.3},
    "drop_path": VPT | {"model.drop_path": 0.1},
    "long_prompts": VPT | {"model.prompt_length": 50},
    "probe_head": VPT | {"model.head_init": "probe"},
    "fast_head": VPT | {HEAD: 1.0},
    "balanced": VPT | {"data.balanced": True},
    "small_batch": VPT | {"train.batch_size": 16},
    "smoothing": VPT | {"loss.label_smoothing": 0.1},
    "auto_augment": VPT | {"data.augment": "auto"},
}
CONFIRM = {name: OPTIONS[name] for name in ("vpt", "small_batch", "auto_augment")}
# `tuned` with prompts alone, AdamW and no shifts, as the study ran it.
PROMPTS_TUNED = {
    "recipe": "tuned",
    "model.peft": (),
    "model.mean_token": False,
    "data.shift": 0.0,
    "train.optimizer": "adamw",
    "train.solve_head": False,
}
FINAL = {
    "quick": QUICK | {"method": "pib_routed"},
    "tuned": PROMPTS_TUNED | {"method": "pib_routed"},
    "tuned_vpt": PROMPTS_TUNED | {"method": "vpt"},
}
TUNED_BASE = {
    **PROMPTS_TUNED,
    "method": "pib_routed",
    "model.backbone": "vit_b16_in21k",
    "data.image_size": 64,
    "data.augment": "d4",
    "train.epochs": 4,
    "train.probe": False,
    "train.report": False,
}
PILOT = {
    "base_slow_head": TUNED_BASE | {HEAD: 0.1},
    "base": TUNED_BASE | {HEAD: 1.0},
    "base_faster": TUNED_BASE | {RATE: 0.03, HEAD: 0.3},
    "base_unshrunk": TUNED_BASE | {HEAD: 1.0, "model.prompt_spread": 0.0},
}
# No rate was searched. VFPT has VPT's, and Adapter+ and PACE have LoRA's best.
NEWER = {
    "beside_vpt": VPT,
    "vfpt": VPT | {"method": "vfpt"},
    **{name: METHODS["lora_faster"] | {"method": name} for name in ("adapter_plus", "pace")},
    "full": METHODS["lora"] | {"method": "full"},
}
# The `paper` recipe as it is on VTAB-1k. This stage alone searches the rate, and wants a GPU.
# On a CPU, add `--config.data.image_size=64 --config.suite.learning_rates=`.
PAPER = {"model.prompt_length": 50, "data.augment": "none"}
LONG = {"paper_vpt": PAPER | {"method": "vpt"}, "paper_routed": PAPER | {"method": "pib_routed"}}
STAGES = {
    "start": START,
    "quick_options": QUICK_OPTIONS,
    "methods": METHODS,
    "repeat": REPEAT,
    "ladder": LADDER,
    "gates": GATES,
    "options": OPTIONS,
    "confirm": CONFIRM,
    "final": FINAL,
    "pilot": PILOT,
    "newer": NEWER,
    "long": LONG,
}
FOUR = (0, 1, 2, 3)
SEEDS = dict.fromkeys(("repeat", "ladder", "gates"), FOUR) | {
    "final": (11, 12, 13),
    "pilot": (0,),
    "long": (0, 1, 2),
}


def get_config(stage: str) -> ConfigDict:
    if stage not in STAGES:
        raise UserError(f"The study has no stage {stage!r}. Choose from {', '.join(STAGES)}.")
    config = default_config()
    config.suite.arms = STAGES[stage]
    config.suite.seeds = SEEDS.get(stage, (0, 1))
    if stage == "long":
        return config
    config.suite.learning_rates = ()
    config.model.backbone = "dinov2_s14"
    config.data.image_size = 56
    config.train.epochs = 10
    config.train.select = "last"
    config.train.validate = "end"
    config.train.precision = "float32"
    if stage != "final":
        config.data.folds = 2
        config.train.test = False
    return config
