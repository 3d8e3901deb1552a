"""Adds a regulariser, a PEFT method, a backbone or a method from a file of your own.

Call these at the top of a config file, or of a file given as `--extension=FILE`.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array

from pib_jax.config.extensions import SOURCES, SourceFile
from pib_jax.config.files import run_file
from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import METHODS, without_prompts
from pib_jax.config.values import Key
from pib_jax.errors import UserError, unknown_choice
from pib_jax.losses.terms import REGULARISERS, Regulariser
from pib_jax.models.backbone import CUSTOM_BACKBONES, Backbone, random_backbone
from pib_jax.models.peft import PEFT, SITES
from pib_jax.models.published import BACKBONES
from pib_jax.models.swin import SwinSpec
from pib_jax.models.tuning import Tuning
from pib_jax.models.vit import ViTSpec
from pib_jax.structs import LayerState

__all__ = [
    "Backbone",
    "LayerState",
    "SwinSpec",
    "Tuning",
    "ViTSpec",
    "add_backbone",
    "add_method",
    "add_peft",
    "add_regulariser",
    "load",
    "random_backbone",
]

_BUILT_IN = frozenset({*REGULARISERS, "path", *PEFT, *METHODS, *BACKBONES})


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
) -> None:
    """Makes `name` a value of `loss.terms`, weighted by the new key `loss.weights.NAME`.

    `measure(layer)` gives one row per image, on each device. `reduce(rows, labels)` gets the rows
    of the whole batch, and gives the layer's penalty.
    """
    _register(name)
    key = Key((0.0,), f"The weight of {name}, by depth", least=0)
    default = key.check("weight", weight)
    KEYS[f"loss.weights.{name}"] = dataclasses.replace(key, default=default)
    REGULARISERS[name] = Regulariser(measure, reduce)


def add_peft(name: str, kind: type) -> None:
    """Makes `name` a `method` and a value of `model.peft`.

    `kind` is a frozen dataclass with `sites`, `init(key, inputs, outputs)` and
    `apply(weights, x, y, dtype)`. Its fields, which need defaults, become the keys `peft.NAME.*`.
    """
    _register(name)
    if not dataclasses.is_dataclass(kind) or kind.__hash__ is None:
        raise UserError(f"Declare {kind.__name__} with @dataclasses.dataclass(frozen=True).")
    default: Any = kind()
    for site in default.sites:
        if site not in SITES:
            raise unknown_choice("site", site, SITES)
    for field in dataclasses.fields(kind):
        value = getattr(default, field.name)
        sample = value[0] if isinstance(value, tuple) and value else value
        if type(sample) not in (bool, int, float, str):
            raise UserError(
                f"{kind.__name__}.{field.name} must default to a number, text or a tuple of those."
            )
        KEYS[f"peft.{name}.{field.name}"] = Key(value, f"A setting of {name}")
    PEFT[name], METHODS[name] = kind, without_prompts(name)


def add_backbone(name: str, build: Callable[[], Backbone]) -> None:
    """Makes `name` a value of `model.backbone`. `build` is called once, when a run needs it."""
    _register(name)
    CUSTOM_BACKBONES[name] = functools.cache(build)


def add_method(name: str, settings: Mapping[str, Any]) -> None:
    """Makes `name` a `method`: a named set of other keys, such as `{"loss.terms": (...)}`."""
    _register(name)
    METHODS[name] = {key: check_setting(key, value) for key, value in settings.items()}


def _register(name: str) -> None:
    """Checks the name, and notes which file called the `add_` function, for a run to keep."""
    if name in _BUILT_IN or not name.isidentifier():
        raise UserError(f"{name!r} is built in, or is not an identifier. Choose another name.")
    path = Path(sys._getframe(2).f_code.co_filename)
    SOURCES.pop(name, None)
    if path.is_file():
        SOURCES[name] = SourceFile(path.absolute(), path.read_bytes())
