"""A checkpoint's files, and a reader that accounts for every tensor in them."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (Registers bfloat16 with NumPy, for safetensors.)
import numpy as np
import safetensors.numpy

from pib_jax.errors import UserError
from pib_jax.models.weights import torch_file
from pib_jax.models.weights.locate import (
    ADAPTER_FILES,
    MODEL_CONFIGS,
    SUFFIXES,
    WEIGHT_FILES,
    about_adapter,
)
from pib_jax.storage import read_json
from pib_jax.structs import Tree


@dataclasses.dataclass(frozen=True)
class CheckpointFiles:
    weights: tuple[Path, ...]
    config: dict[str, Any]  # Empty for a bare file.
    preprocessor: dict[str, Any]
    has_adapter: bool = False

    @classmethod
    def at(cls, path: Path) -> "CheckpointFiles":
        """A Hub-style folder, or one file. A file with a Hub name takes the configs beside it."""
        described = path.is_dir() or path.name in WEIGHT_FILES
        if path.is_dir():
            found = [path / name for name in WEIGHT_FILES if (path / name).is_file()]
            found = found[:1] or sorted(p for p in path.iterdir() if p.suffix in SUFFIXES)
            if len(found) != 1:
                raise UserError(
                    f"{path} holds no model.safetensors, and {len(found)} other weight files. "
                    "Set model.backbone to the file itself."
                )
            (path,) = found
        if path.name in ADAPTER_FILES:
            raise UserError(about_adapter(path.parent))
        config, preprocessor, processor = (
            read_json(file) if described and file.is_file() else {}
            for file in (path.with_name(name) for name in MODEL_CONFIGS)
        )
        shards = (
            read_json(path).get("weight_map", {}).values() if path.suffix == ".json" else [path]
        )
        names = sorted({Path(shard).name for shard in shards})
        # As in transformers, a processor's file comes before that of its part for images.
        preprocessor = processor.get("image_processor") or preprocessor
        adapter = described and any(path.with_name(name).exists() for name in ADAPTER_FILES)
        return cls(tuple(map(path.with_name, names)), config, preprocessor, adapter)

    def read(self) -> "Tensors":
        arrays: dict[str, np.ndarray] = {}
        for path in self.weights:
            try:
                arrays |= _read_file(path)
            except Exception as error:  # Each format fails in its own ways on a damaged file.
                raise UserError(
                    f"Cannot read the weights in {path}: {error or type(error).__name__}. "
                    "If it was downloaded, fetch it again."
                ) from None
        return Tensors(self.weights[0], arrays)


def _read_file(path: Path) -> dict[str, np.ndarray]:
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    return torch_file.read(path)


class Tensors:
    """Hands out each tensor once, in the shape asked for. `finish` refuses what is left over."""

    def __init__(self, path: Path, arrays: dict[str, np.ndarray]) -> None:
        self.path = path
        self.prefix = ""
        self._arrays = arrays

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._arrays

    def enter(self, marker: str) -> bool:
        """If some name ends with `marker`, reads from now on under that name's prefix."""
        prefixes = [name.removesuffix(marker) for name in self._arrays if name.endswith(marker)]
        whole = [prefix for prefix in prefixes if prefix[-1:] in ("", ".", "/")]
        # MoCo's pre-training file holds a second encoder, which nobody fine-tunes.
        whole = [prefix for prefix in whole if "momentum_encoder" not in prefix]
        if whole:
            self.prefix = min(whole, key=len)
        return bool(whole)

    def count(self, pattern: str) -> int:
        """One more than the highest number that `pattern`, with `{}` in it, has in a name."""
        start = re.escape(self.prefix + pattern).replace(r"\{\}", r"(\d+)")
        numbers = (re.match(start, name) for name in self._arrays)
        return 1 + max((int(match[1]) for match in numbers if match), default=-1)

    def peek(self, name: str, rank: int) -> np.ndarray:
        if name not in self:
            raise UserError(f"{self.path} lacks the tensor {self.prefix}{name}.")
        array = self._arrays[self.prefix + name]
        if array.ndim != rank:
            raise self.misshapen(name, f"{rank} axes")
        return array

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        return self.peek(name, rank).shape

    def misshapen(self, name: str, expected: object) -> UserError:
        found = self._arrays[self.prefix + name].shape
        return UserError(
            f"{self.path}: {self.prefix}{name} has shape {found}; expected {expected}."
        )

    def take(self, name: str, *shape: int) -> np.ndarray:
        if self.shape(name, len(shape)) != shape:
            raise self.misshapen(name, shape)
        array = self._arrays.pop(self.prefix + name).astype(np.float32)
        if not np.isfinite(array).all():
            raise UserError(f"{self.path}: {self.prefix}{name} holds values that are not finite.")
        return array

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = True) -> Tree:
        """A PyTorch linear layer in Flax's layout; a layer that has no bias gets zeros."""
        kernel = self.take(f"{name}.weight", outputs, inputs).T
        offset = self.take(f"{name}.bias", outputs) if bias else np.zeros(outputs, np.float32)
        return {"kernel": kernel, "bias": offset}

    def squeezed(self, name: str, *shape: int) -> np.ndarray:
        """As `take`, for a tensor that some families store with a batch axis or two before it."""
        extra = self._arrays[self.prefix + name].ndim - len(shape) if name in self else 0
        return self.take(name, *[1] * extra, *shape).reshape(shape)

    def rows(self, name: str) -> int:
        """Of a table, with or without a batch axis."""
        flat = name in self and self._arrays[self.prefix + name].ndim == 2
        return self.shape(name, 2 if flat else 3)[-2]

    def patches(self, name: str, patch: int, width: int, bias: bool = True) -> Tree:
        kernel = self.take(f"{name}.weight", width, 3, patch, patch).transpose(2, 3, 1, 0)
        offset = self.take(f"{name}.bias", width) if bias else np.zeros(width, np.float32)
        return {"kernel": kernel.reshape(-1, width), "bias": offset}

    def norm(self, name: str, width: int) -> Tree:
        scale, bias = (self.take(f"{name}.{part}", width) for part in ("weight", "bias"))
        return {"scale": scale, "bias": bias}

    def finish(self, unused: str) -> None:
        """`unused` matches the parts of a checkpoint that are not the backbone, such as heads."""
        extra = sorted(name for name in self._arrays if not re.search(unused, name))
        if extra:
            more = f" and {len(extra) - 3} more" if len(extra) > 3 else ""
            raise UserError(
                f"{self.path} has tensors that this architecture does not: "
                f"{', '.join(extra[:3])}{more}. Leaving them out would change its features."
            )
