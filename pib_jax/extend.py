"""Adds a loss, a PEFT method, a kind of prompt, a head, a training rule or a backbone of your own.

Call these at the top of a config file, or of a file given as `--extension=FILE`.
Your part takes the place of a built-in one of its name.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array

from pib_jax.config.extensions import OWN_NAMES, SOURCES, SourceFile
from pib_jax.config.files import run_file
from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import (
    METHODS,
    beside_prompts,
    with_transformed_prompts,
    without_prompts,
)
from pib_jax.config.values import Key
from pib_jax.errors import UserError, unknown_choice
from pib_jax.losses.terms import Regulariser
from pib_jax.losses.total import PIB_TERMS
from pib_jax.models.backbone import Backbone, random_backbone
from pib_jax.models.peft import SITES
from pib_jax.models.published import BACKBONES
from pib_jax.models.swin import SwinSpec
from pib_jax.models.tuning import Tuning
from pib_jax.models.vit import ViTSpec
from pib_jax.registry import (
    CUSTOM_BACKBONES,
    HEADS,
    OUTPUT_LOSSES,
    PEFT,
    PROMPT_TRANSFORMS,
    REGULARISERS,
    RULES,
)
from pib_jax.store.tracking import CALLBACKS, Callback
from pib_jax.structs import Batch, Context, ForwardPass, GateStep, LayerState
from pib_jax.train.metrics import LOGGED
from pib_jax.train.rules import HOOKS

__all__ = [
    "Backbone",
    "Batch",
    "Context",
    "ForwardPass",
    "GateStep",
    "LayerState",
    "SwinSpec",
    "Tuning",
    "ViTSpec",
    "add_backbone",
    "add_callback",
    "add_head",
    "add_loss",
    "add_method",
    "add_peft",
    "add_prompt_transform",
    "add_regulariser",
    "add_rule",
    "load",
    "random_backbone",
]


def load(path: Path | str) -> None:
    """Runs an extension file. A stored run never does this by itself."""
    if not Path(path).is_file():
        raise UserError(f"There is no extension file {path}.")
    run_file(Path(path))


def add_regulariser(
    name: str,
    measure: Callable[[LayerState], Array],
    reduce: Callable[[Array, Array], Array] = lambda rows, labels: rows.mean(),
    *,
    weight: float | Sequence[float] = 0.01,
    normalise: bool = True,
) -> None:
    """Makes `name` a value of `loss.terms`, weighted by the new key `loss.weights.NAME`.

    `measure(layer)` gives one row per image, on each device. `reduce(rows, labels)` gets the rows
    of the whole batch, and gives the layer's penalty. With `normalise=False`, that is not divided
    by its mean size over the layers.
    """
    _register(name)
    _add_weight(name, Key((0.0,), f"The weight of {name}, by depth", least=0), weight)
    OUTPUT_LOSSES.pop(name, None)
    REGULARISERS[name] = Regulariser(measure, reduce, normalise)


def add_loss(name: str, loss: Callable[[ForwardPass], Array], *, weight: float = 1.0) -> None:
    """Makes `name` a value of `loss.terms`, weighted by the new key `loss.weights.NAME`.

    `loss(forward)` sees the logits, may call the model again, and gives one value per image.
    """
    _register(name)
    _add_weight(name, Key(0.0, f"The weight of {name}", least=0), weight)
    REGULARISERS.pop(name, None)
    OUTPUT_LOSSES[name] = loss


def add_peft(name: str, kind: type) -> None:
    """Makes `name` a `method` and a value of `model.peft`.

    `kind` is a frozen dataclass with `sites`, `init(key, inputs, outputs)` and
    `apply(weights, x, y, dtype)`, which may also take a `context`. Its fields, which need defaults,
    become the keys `peft.NAME.*`.
    """
    _register(name)
    default = _with_defaults(kind)
    for site in default.sites:
        if site not in SITES:
            raise unknown_choice("site", site, SITES)
    _add_kind(PEFT, name, kind)
    METHODS[name] = (beside_prompts if "prompts" in default.sites else without_prompts)(name)


def add_prompt_transform(name: str, kind: type) -> None:
    """Makes `name` a `method` and a value of `model.prompt_transform`.

    `kind` is a frozen dataclass. Its `init(key, prompts)` turns the starting prompts, a list with
    an [M, D] for each prompted block, into weights; `apply(weights)` gives such a list back.
    """
    _register(name)
    _add_kind(PROMPT_TRANSFORMS, name, kind)
    METHODS[name] = with_transformed_prompts(name)


def add_head(name: str, kind: type) -> None:
    """Makes `name` a value of `model.head_type`.

    `kind` is a frozen dataclass with `init(key, features, outputs)`, which gives its weights, and
    `apply(weights, features)`, which gives one image's logits.
    """
    _register(name)
    _add_kind(HEADS, name, kind)


def add_rule(name: str, kind: type) -> None:
    """Makes `name` a value of `train.rules`.

    `kind` is a frozen dataclass. Each of its public methods takes over one part of training:
    `change_batch`, `task_loss`, `optimiser`, `schedule`, `average`, `start_prompts`, `gate_loss`
    or `divisors`.
    """
    _register(name)
    methods = [m for m in dir(kind) if callable(getattr(kind, m)) and not m.startswith("_")]
    for method in methods or ["none"]:
        if method not in HOOKS:  # A misspelt one would silently do nothing.
            raise unknown_choice(f"method of {kind.__name__}", method, HOOKS)
    _add_kind(RULES, name, kind)


def add_backbone(name: str, build: Callable[[], Backbone]) -> None:
    """Makes `name` a value of `model.backbone`. `build` is called once, when a run needs it."""
    _register(name)
    BACKBONES.pop(name, None)
    CUSTOM_BACKBONES[name] = functools.cache(build)


def add_method(name: str, settings: Mapping[str, Any]) -> None:
    """Makes `name` a `method`: a named set of other keys, such as `{"loss.terms": (...)}`."""
    _register(name)
    METHODS[name] = {key: check_setting(key, value) for key, value in settings.items()}


def add_callback(name: str, callback: Callback) -> None:
    """Has every run call it after each epoch, with its row of `metrics.jsonl` and `workdir`."""
    CALLBACKS[name] = callback


def _add_weight(name: str, key: Key, weight: Any) -> None:
    if name in LOGGED:
        raise UserError(f"metrics.jsonl has a field {name!r} of its own. Choose another name.")
    if name in PIB_TERMS:
        raise UserError(f"The gates and the path penalty rest on {name!r}. Choose another name.")
    KEYS[f"loss.weights.{name}"] = dataclasses.replace(key, default=key.check("weight", weight))


def _with_defaults(kind: type) -> Any:
    if not dataclasses.is_dataclass(kind) or kind.__hash__ is None:
        raise UserError(f"Declare {kind.__name__} with @dataclasses.dataclass(frozen=True).")
    return kind()


def _add_kind(table: dict[str, Any], name: str, kind: type) -> None:
    """A name has one set of keys, so it is of one kind."""
    _add_fields(name, _with_defaults(kind))
    for other in (PEFT, PROMPT_TRANSFORMS, HEADS, RULES):
        if other is not table:
            other.pop(name, None)
    table[name] = kind


def _add_fields(name: str, default: Any) -> None:
    """As the keys `peft.NAME.*`, in place of any that there were."""
    keys = {}
    for field in dataclasses.fields(default):
        value = getattr(default, field.name)
        sample = value[0] if isinstance(value, tuple) and value else value
        if type(sample) not in (bool, int, float, str):
            owner = type(default).__name__
            raise UserError(
                f"{owner}.{field.name} must default to a number, text or a tuple of those."
            )
        keys[f"peft.{name}.{field.name}"] = Key(value, f"A setting of {name}")
    for old in [key for key in KEYS if key.startswith(f"peft.{name}.")]:
        del KEYS[old]
    KEYS.update(keys)


def _register(name: str) -> None:
    """Checks the name, and notes which file called the `add_` function, for a run to keep."""
    if not name.isidentifier():
        raise UserError(f"{name!r} is not an identifier. Choose another name.")
    path = Path(sys._getframe(2).f_code.co_filename)
    OWN_NAMES[name] = None
    SOURCES.pop(name, None)
    if path.is_file():
        SOURCES[name] = SourceFile(path.absolute(), path.read_bytes())
