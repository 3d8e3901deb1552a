"""A pretrained backbone, loaded once per process."""

import dataclasses
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.errors import UserError
from pib_jax.models.tuning import Architecture, Tuning
from pib_jax.models.weights import convert, locate
from pib_jax.models.weights.checkpoint import CheckpointFiles
from pib_jax.models.weights.torch_layouts import PixelStatistics
from pib_jax.structs import Tree

_XLA_ALIGNMENT = 64  # Bytes.


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    architecture: Architecture
    params: Tree  # float32 NumPy arrays; the large matrices are named "kernel".
    pixels: PixelStatistics | None  # Mean and standard deviation, of pixels in 0 to 1.
    licence: str = "unknown"
    fingerprint: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "params", jax.tree.map(_aligned, self.params))
        if not self.fingerprint:
            identity = convert.fingerprint(self.architecture, self.params)
            object.__setattr__(self, "fingerprint", identity)

    def pixel_statistics(self, mean: tuple[float, ...], std: tuple[float, ...]) -> PixelStatistics:
        """The checkpoint's own statistics, unless the config overrides them."""
        if self.pixels is None:
            if not (mean and std):
                raise UserError(
                    "The checkpoint does not say how its pixels were scaled. Set model.pixel_mean "
                    "and model.pixel_std: 0.5 and 0.5 for Google's ViT weights; 0.485,0.456,0.406 "
                    "and 0.229,0.224,0.225 for most others."
                )
            return _rgb(mean), _rgb(std)
        return _rgb(mean or self.pixels[0]), _rgb(std or self.pixels[1])


def _aligned(weights: np.ndarray) -> np.ndarray:
    """A copy that XLA's CPU code can use where it lies, so that the weights are held only once."""
    weights = np.asarray(weights)
    room = np.empty(weights.nbytes + _XLA_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _XLA_ALIGNMENT
    copy = room[start : start + weights.nbytes].view(weights.dtype).reshape(weights.shape)
    copy[...] = weights
    return copy


def _rgb(values: tuple[float, ...]) -> tuple[float, ...]:
    return values * 3 if len(values) == 1 else values


CUSTOM_BACKBONES: dict[str, Callable[[], Backbone]] = {}
_IN_USE: weakref.WeakValueDictionary[tuple[object, ...], Backbone] = weakref.WeakValueDictionary()


def load_backbone(name: str, heads: int = 0) -> Backbone:
    """By short name, Hub id or path. Models that use the same files share one copy."""
    if name in CUSTOM_BACKBONES:
        return CUSTOM_BACKBONES[name]()
    files = CheckpointFiles.at(locate.locate(name))
    stated = files.config.get("pretrained_cfg", {}).get("license", "unknown")
    licence = locate.BACKBONES[name].licence if name in locate.BACKBONES else stated
    key = (convert.cache_key(files, heads), licence)
    backbone = _IN_USE.get(key)
    if backbone is None:
        (architecture, params, pixels), identity = convert.convert(files, heads)
        backbone = _IN_USE[key] = Backbone(architecture, params, pixels, licence, identity)
    return backbone


def random_backbone(architecture: Architecture, image_size: int, seed: int = 0) -> Backbone:
    """Random weights of a plausible scale, for measuring speed without a download."""
    architecture.check_image_size(image_size)
    images = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    shapes = jax.eval_shape(architecture.module(Tuning()).init, jax.random.key(0), images)
    rng = np.random.default_rng(seed)

    def draw(path: tuple[jax.tree_util.DictKey, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = str(path[-1].key)
        spread = leaf.shape[0] ** -0.5 if name == "kernel" else 0.1
        centre = np.float32(name.startswith("scale"))
        return rng.standard_normal(leaf.shape, np.float32) * np.float32(spread) + centre

    params = jax.tree.map_with_path(draw, shapes["params"])
    return Backbone(architecture, params, ((0.5,) * 3, (0.5,) * 3))
