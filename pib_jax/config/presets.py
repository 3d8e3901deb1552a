"""Methods and recipes: named sets of the other keys.

A method says what trains beside the head, and on which losses. All work on ViT and Swin. `vpt`,
`pib` and `pib_routed` differ only in their losses, so they are a matched comparison. The parts
combine: `model.peft=lora,ssf` adds those to any method, and `model.peft=lora` with
`model.prompts=none` trains LoRA with PIB's regularisers.

`full` trains the backbone at `train.rate_scale.pretrained` times the learning rate, and its
checkpoints hold the backbone four times. `pace` builds on that paper's additive LoRA, and its
second pass doubles a step's cost. `linear` trains the head by gradient steps, where
`train.probe_only=True` solves for it.

A recipe is a set of training settings:

- `paper` is the keys' defaults. On VTAB-1k it has 50 prompts and no augmentation.
- `release` is the PIB authors' tuned settings for each VTAB-1k task, of which six add LoRA,
  adapters or SSF. Add `data.train_split=trainval` to train on all 1,000 images, as they do.
- `vpt` is VPT's own: SGD, prompt dropout, ImageNet's pixel statistics, and for each task the prompt
  length with which Adapter+'s authors repeated it. Here the images are resized by Pillow's bicubic
  filter.
- `tuned` is for short runs on your own images. It adds LoRA to the prompts, and chooses the model
  and the steps to fit `train.minutes`.

Unlike in the authors' code, the head starts at zero and the schedules move at every step. On
backbones with large features, `paper` and `tuned` limit the head's learning rate, to 0.003 for MAE
and 0.001 for DINOv2 and Swin. Setting `train.rate_scale.head` overrules that.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypedDict

from pib_jax.config.extensions import OWN_NAMES
from pib_jax.config.keys import KEYS

Settings = dict[str, Any]
"""Values by dotted key, such as `{"train.epochs": 10}`."""

_TASK_LOSS_ONLY: Settings = {"loss.terms": (), "loss.routing": False}


def without_prompts(*peft: str) -> Settings:
    return {**_TASK_LOSS_ONLY, "model.prompts": "none", "model.peft": peft}


def beside_prompts(*peft: str) -> Settings:
    return {**_TASK_LOSS_ONLY, "model.peft": peft}


def with_transformed_prompts(name: str) -> Settings:
    return {**_TASK_LOSS_ONLY, "model.prompt_transform": name}


METHODS: dict[str, Settings] = {
    "pib_routed": {},
    "pib": {"loss.routing": False},
    "vpt": _TASK_LOSS_ONLY,
    "vpt_shallow": {**_TASK_LOSS_ONLY, "model.prompts": "shallow", "model.peft": ()},
    "linear": without_prompts(),
    **{name: without_prompts(name) for name in ("bias", "lora", "adapter", "ssf")},
    **{name: without_prompts(name) for name in ("dora", "convpass", "fact")},
    "full": without_prompts() | {"model.train_backbone": True},
    "adapter_plus": without_prompts("adapter_plus") | {"model.drop_path": 0.1},
    "vfpt": with_transformed_prompts("vfpt"),
    "pace": without_prompts("pace") | {"loss.terms": ("pace",)},
}
TRAINS = {
    "pib_routed": "Deep prompts and gates, with all of PIB's losses",
    "pib": "Deep prompts, with PIB's losses and no gates",
    "vpt": "Deep prompts (VPT-Deep)",
    "vpt_shallow": "Prompts that enter before the first block, and flow through the others",
    "linear": "Only the head",
    "bias": "An offset to every bias (BitFit)",
    "lora": "A low-rank update at `peft.lora.sites`",
    "adapter": "A ReLU bottleneck beside each MLP",
    "ssf": "A scale and a shift after each norm and linear layer",
    "dora": "A low-rank update of a matrix's directions, and their lengths (arXiv 2402.09353)",
    "convpass": "A narrow convolution beside attention and beside the MLP (arXiv 2207.07039)",
    "fact": "Updates from two factors that all blocks share (FacT-TT, arXiv 2212.03145)",
    "full": "Every weight of the backbone",
    "adapter_plus": "A scaled bottleneck after each block, with drop-path (arXiv 2406.06820)",
    "vfpt": "Deep prompts, of which a share pass through a Fourier transform (arXiv 2411.01327)",
    "pace": "LoRA with noise, and a loss on two passes' disagreement (arXiv 2409.17137)",
}
"""What each built-in method trains, for the reference."""

AS_PROBE = METHODS["linear"] | {"model.train_backbone": False, "model.head_type": ""}
"""Over any run's settings, these describe its linear probe."""


def probe_view(settings: Mapping[str, Any]) -> Settings:
    """Where a run's probe sees the images otherwise than its tuned model does."""
    if not (size := settings["train.probe_size"]):
        return {}
    whole = {"model.blocks": 0, "model.mean_token": False}
    return {"data.image_size": size, "train.probe_size": 0, **whole}


WITHOUT_LINEAR_HEAD: Settings = {
    "train.centre_head": False,
    "train.solve_head": False,
    "model.head_init": "zero",
}
"""Turns off what only the usual head can do."""


def patch_view(settings: Mapping[str, Any], blocks: int) -> Settings:
    """The same for the probe of `train.patch_probe`, on so many blocks."""
    return WITHOUT_LINEAR_HEAD | {
        **{"data.image_size": settings["train.patch_probe"], "model.patch_head": True},
        **{"model.blocks": blocks, "model.mean_token": bool(blocks), "model.head_type": ""},
        **{"train.probe_size": 0, "train.patch_probe": 0},
    }


def _tuned_by_authors(
    prompts: int, optimizer: str, rate: float, decay: float, strength: float, *more: Settings
) -> Settings:
    settings = {
        "model.prompt_length": prompts,
        "model.prompt_init": "xavier" if optimizer == "sgd" else "normal",
        "data.augment": "none",
        "train.optimizer": optimizer,
        "train.learning_rate": rate,
        "train.weight_decay": decay,
        "loss.strength": strength,  # Ten times the authors' scale s.
    }
    for extra in more:
        settings |= extra
    return settings


def _rrc(least_area: float) -> Settings:
    return {"data.augment": "rrc", "data.crop_scale": least_area}


_FLIP, _D4 = {"data.augment": "flip"}, {"data.augment": "d4"}
_SMOOTH, _MEAN_TOKEN = {"loss.label_smoothing": 0.1}, {"model.mean_token": True}
_SSF, _LORA, _ADAPTER = ({"model.peft": (name,)} for name in ("ssf", "lora", "adapter"))
_LORA_AND_ADAPTER = {"model.peft": ("lora", "adapter")}
_ALL_SITES = {"peft.lora.sites": ("qkv", "proj", "fc1", "fc2")}
_LONG = {"train.epochs": 300, "train.warmup_fraction": 10 / 300, "loss.ramp_fraction": 10 / 300}

# From configs/vtab/*.yaml of github.com/xixiaouab/MM-26-PIB, at fc0e0b8.
_RELEASE_VTAB = {
    "cifar": _tuned_by_authors(1, "sgd", 0.625, 1e-3, 0.1, _rrc(0.5)),
    "caltech101": _tuned_by_authors(1, "adamw", 0.01, 1e-4, 0.1, _FLIP, _SMOOTH),
    "dtd": _tuned_by_authors(10, "sgd", 0.625, 1e-2, 1.0, _D4, _MEAN_TOKEN),
    "oxford_flowers102": _tuned_by_authors(1, "adamw", 0.003, 1e-4, 0.1, _rrc(0.25)),
    "oxford_iiit_pet": _tuned_by_authors(1, "sgd", 0.625, 1e-2, 1.0, _rrc(0.25), _LONG),
    "svhn": _tuned_by_authors(1, "adamw", 0.01, 1e-2, 0.1, _SSF),
    "sun397": _tuned_by_authors(1, "sgd", 0.125, 1e-3, 0.3, _SMOOTH),
    "patch_camelyon": _tuned_by_authors(10, "adamw", 0.003, 1e-4, 1.0, _D4, _SMOOTH, _LONG),
    "eurosat": _tuned_by_authors(10, "adamw", 0.01, 1e-4, 0.1, _rrc(0.5), _MEAN_TOKEN),
    "resisc45": _tuned_by_authors(1, "adamw", 0.01, 1e-4, 0.1, _D4, _ADAPTER, _SMOOTH),
    "diabetic_retinopathy": _tuned_by_authors(50, "adamw", 0.01, 1e-4, 1.0, _FLIP),
    "clevr_count": _tuned_by_authors(1, "adamw", 0.001, 1e-2, 0.3, _FLIP, _LORA_AND_ADAPTER),
    "clevr_dist": _tuned_by_authors(10, "adamw", 0.0005, 1e-4, 1.0, _LORA),
    "dmlab": _tuned_by_authors(50, "adamw", 0.01, 1e-4, 1.0),
    "kitti": _tuned_by_authors(1, "adamw", 0.01, 1e-2, 0.1, _FLIP, _SSF),
    "dsprites_loc": _tuned_by_authors(100, "adamw", 0.003, 1e-4, 0.3),
    "dsprites_ori": _tuned_by_authors(200, "adamw", 0.003, 1e-4, 1.0),
    "smallnorb_azi": _tuned_by_authors(10, "adamw", 0.003, 1e-2, 0.1, _LORA, _ALL_SITES),
    "smallnorb_ele": _tuned_by_authors(200, "sgd", 0.125, 1e-3, 1.0),
}

# From github.com/KMnP/vpt, at 4410440. Its rates are for a batch of 256, and it has 64.
_VPT: Settings = {
    "data.augment": "crop",
    "data.balanced": False,
    "model.pixel_mean": (0.485, 0.456, 0.406),
    "model.pixel_std": (0.229, 0.224, 0.225),
    "model.prompt_init": "xavier",
    "model.prompt_dropout": 0.1,
    "train.optimizer": "sgd",
    "train.learning_rate": 0.25,
}
_VPT_RATES = tuple(rate / 4 for rate in (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50))
# As github.com/visinf/adapter_plus has them, at 191c4ab.
_VTAB_LENGTHS = 10, 10, 10, 1, 1, 50, 5, 100, 100, 10, 1, 100, 200, 100, 100, 100, 100, 200, 200
_VPT_LENGTHS = {
    **dict(zip((f"vtab/{task}" for task in _RELEASE_VTAB), _VTAB_LENGTHS, strict=True)),
    **{"fgvc/cub": 10, "fgvc/nabirds": 50, "fgvc/flowers": 5, "fgvc/dogs": 100, "fgvc/cars": 200},
}


def _as_in_vpt(task: str) -> Settings:
    augment = {"data.augment": "none"} if task.startswith("vtab/") else {}
    return _VPT | augment | {"model.prompt_length": _VPT_LENGTHS[task]}


BASELINES: dict[str, Settings] = {
    "vpt_published": {
        "method": "vpt",
        "recipe": "vpt",
        "suite.learning_rates": _VPT_RATES,
        "suite.search": {"train.weight_decay": (0.0, 1e-4, 1e-3, 1e-2)},
    }
}
"""Arms that any suite may name: a method with its authors' recipe and search."""


_PAPER: Settings = {"auto": ("train.rate_scale.head",)}

# Chosen on validation images, with DINOv2-S. At the published `loss.strength` the regularisers
# cost accuracy here. Dropping patches, starting on smaller images, drop-path, longer prompts and
# label smoothing did not help. Without `train.centre_head`, a short run can stay at chance.
_TUNED: Settings = {
    "auto": (
        *("data.val_fraction", "data.test_fraction", "data.balanced", "data.augment", "data.shift"),
        *("model.backbone", "model.blocks", "model.mean_token", "data.image_size"),
        *("train.batch_size", "train.epochs", "train.steps", "train.rate_scale.head"),
        *("train.select", "train.solve_head", "train.probe_only", "train.feature_bank"),
        *("train.probe_size", "data.cross_validate", "data.tile_size", "train.patch_probe"),
    ),
    "data.augment": "none",  # If the user leaves it out of `auto`.
    "model.prompt_init": "blends",
    "model.prompt_spread": 0.1,
    **_LORA,
    **_ALL_SITES,
    "loss.strength": 0.1,
    "train.optimizer": "muon",
    "train.learning_rate": 0.01,
    "train.rate_scale.prompts": 0.2,
    "train.rate_scale.peft": 0.2,
    "train.rate_scale.head": 0.1,
    "train.centre_head": True,
    "train.use_clock": True,
    "train.probe": True,
    "train.probe_images": 5000,
    "train.keep_probe": True,
    "train.layer_metrics": False,
    "train.report": True,
}

RECIPES: dict[str, dict[str, Settings]] = {
    # A flip would corrupt VTAB-1k's position and angle labels.
    "paper": {"": _PAPER, "vtab": _PAPER | {"model.prompt_length": 50, "data.augment": "none"}},
    "release": {
        "": {"data.augment": "crop"},  # The authors' base config for FGVC and HTA.
        **{f"vtab/{task}": settings for task, settings in _RELEASE_VTAB.items()},
    },
    "tuned": {"": _TUNED},
    "vpt": {"": _VPT, **{task: _as_in_vpt(task) for task in _VPT_LENGTHS}},
}
"""What differs from the keys' defaults: for a task, for a benchmark, and under "" for all else."""


class Presets(TypedDict):
    """All that a config is built from, beside what the user gave. A suite stores its own."""

    defaults: Settings
    recipes: dict[str, dict[str, Settings]]
    methods: dict[str, Settings]


def presets_in_force(stored: Presets | None = None) -> Presets:
    """Today's, overruled by any that were stored. What the user's own code defines is today's."""
    defaults = {name: key.default for name, key in KEYS.items()}
    stored = stored or Presets(defaults={}, recipes={}, methods={})
    ours = KEYS.keys() - own_keys()
    return Presets(
        defaults=defaults | {k: value for k, value in stored["defaults"].items() if k in ours},
        recipes=RECIPES | stored["recipes"],
        methods=METHODS | {k: one for k, one in stored["methods"].items() if k not in OWN_NAMES},
    )


def presets_to_store() -> Presets:
    """Today's, without what the user's own code defines."""
    ours = KEYS.keys() - own_keys()
    return Presets(
        defaults={name: key.default for name, key in KEYS.items() if name in ours},
        recipes=RECIPES,
        methods={name: one for name, one in METHODS.items() if name not in OWN_NAMES},
    )


def own_keys(parts: Collection[str] = OWN_NAMES) -> set[str]:
    """Those that belong to the user's own parts."""
    prefixes = tuple(f"peft.{name}." for name in parts)
    weights = {f"loss.weights.{name}" for name in parts}
    return {key for key in KEYS if key in weights or key.startswith(prefixes)}


def own_settings(method: str | None) -> Settings:
    """What the user's own code sets. It counts as given, so that an edit makes another run."""
    defaults = {name: KEYS[name].default for name in own_keys()}
    return defaults | (METHODS.get(method, {}) if method in OWN_NAMES else {})


def recipe_for(recipe: dict[str, Settings], source: str) -> Settings:
    benchmark = source.partition("/")[0] if "/" in source else ""
    return next(recipe[scope] for scope in (source, benchmark, "") if scope in recipe)
