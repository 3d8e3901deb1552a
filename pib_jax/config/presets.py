"""Methods and recipes: named sets of the other keys."""

from collections.abc import Callable
from typing import Any

from pib_jax.config.keys import KEYS
from pib_jax.errors import unknown_choice

Settings = dict[str, Any]
"""Values by dotted key, such as `{"train.epochs": 10}`."""

_TASK_LOSS_ONLY: Settings = {"loss.terms": (), "loss.routing": False}


def without_prompts(*peft: str) -> Settings:
    return {**_TASK_LOSS_ONLY, "model.prompts": "none", "model.peft": peft}


def with_transformed_prompts(name: str) -> Settings:
    return {**_TASK_LOSS_ONLY, "model.prompt_transform": name}


METHODS: dict[str, Settings] = {
    "pib_routed": {},
    "pib": {"loss.routing": False},
    "vpt": _TASK_LOSS_ONLY,
    "vpt_shallow": {**_TASK_LOSS_ONLY, "model.prompts": "shallow", "model.peft": ()},
    "linear": without_prompts(),
    **{name: without_prompts(name) for name in ("bias", "lora", "adapter", "ssf")},
    "full": without_prompts() | {"model.train_backbone": True},
    "adapter_plus": without_prompts("adapter_plus") | {"model.drop_path": 0.1},
    "vfpt": with_transformed_prompts("vfpt"),
    "pace": without_prompts("pace") | {"loss.terms": ("pace",)},
}

AS_PROBE = METHODS["linear"] | {"model.train_backbone": False}
"""Over any run's settings, these describe its linear probe."""


def _paper(source: str) -> Settings:
    # A flip would corrupt VTAB-1k's position and angle labels.
    return {"model.prompt_length": 50, "data.augment": "none"} if source.startswith("vtab/") else {}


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


def _release(source: str) -> Settings:
    if not source.startswith("vtab/"):
        return {"data.augment": "crop"}  # Their FGVC and HTA base config.
    task = source.removeprefix("vtab/")
    if task not in _RELEASE_VTAB:
        raise unknown_choice("VTAB-1k task", task, _RELEASE_VTAB)
    return _RELEASE_VTAB[task]


def _first_tuned(source: str) -> Settings:
    return {
        "auto": (
            *("data.val_fraction", "data.test_fraction", "data.image_size", "model.backbone"),
            *("train.batch_size", "train.epochs", "model.head_init", "train.rate_scale.head"),
            "train.select",
        ),
        "data.augment": "none",
        "loss.strength": 0.1,
        "train.learning_rate": 0.01,
        "train.layer_metrics": False,
        "train.probe": True,
        "train.report": True,
    }


def _second_tuned(source: str) -> Settings:
    return {
        "auto": (
            *("data.val_fraction", "data.test_fraction", "data.image_size", "model.backbone"),
            *("train.batch_size", "train.epochs", "model.head_init", "train.select"),
            *("data.balanced", "data.augment"),
        ),
        "data.augment": "none",  # If the user leaves it out of `auto`.
        "model.prompt_init": "patches",
        "model.prompt_spread": 0.1,
        "loss.strength": 0.1,
        "train.learning_rate": 0.01,
        "train.rate_scale.head": 0.1,
        "train.centre_head": True,
        "train.layer_metrics": False,
        "train.probe": True,
        "train.report": True,
    }


def _third_tuned(source: str) -> Settings:
    settings = _second_tuned(source)
    return settings | {"auto": (*settings["auto"], "train.rate_scale.head")}


def _tuned(source: str) -> Settings:
    """What won in docs/study/README.md and docs/panel/README.md."""
    settings = _third_tuned(source)
    more = ("data.shift", "model.blocks", "model.mean_token", "train.steps", "train.feature_bank")
    return {
        **settings,
        **_LORA,
        **_ALL_SITES,
        "auto": (*settings["auto"], *more, "train.probe_only", "train.solve_head"),
        "train.optimizer": "muon",
        "train.rate_scale.prompts": 0.2,
        "train.rate_scale.peft": 0.2,
        "train.use_clock": True,
        "train.probe_images": 5000,
        "train.keep_probe": True,
    }


RECIPES: dict[str, Callable[[str], Settings]] = {
    "paper": _paper,
    "release": _release,
    "tuned": _tuned,
}
"""Each maps `data.source` to what differs from the defaults in `keys`, which are the paper's."""

EARLIER_EDITIONS: dict[str, tuple[Callable[[str], Settings], ...]] = {
    "tuned": (_first_tuned, _second_tuned, _third_tuned)
}
"""Never change these: runs and suites that began under one are resumed under it."""

LATEST_EDITION = int(KEYS["recipe_edition"].most)


def recipe_settings(name: str, source: str, edition: int = LATEST_EDITION) -> Settings:
    editions = (*EARLIER_EDITIONS.get(name, ()), RECIPES[name])
    edition = min(edition, len(editions))
    return editions[edition - 1](source) | {"recipe_edition": edition}


def with_method(recipe: Settings, method: str, given: Settings) -> Settings:
    """A recipe slows the prompts only beside a module such as LoRA. Alone, they need the rate."""
    alone = not (recipe | METHODS[method] | given).get("model.peft")
    unused = {"train.rate_scale.prompts"} if alone else set()
    return {name: value for name, value in recipe.items() if name not in unused} | METHODS[method]
