"""Recognises a checkpoint's layout from its keys, converts it once, and keeps the result.

The layouts are those of transformers; timm's ViT, DINOv2 and Swin; the official `.pth` files of
MAE, MoCo v3 and Swin; and Google's `.npz`. A `.pth` file is read without running anything that its
pickle names. A missing, extra or misshapen tensor is an error. Distillation tokens, Swin version 2,
unmerged peft adapters and timm ViTs that pool their patches are refused.

The LayerNorm epsilon, the activation and the pixel statistics come from the checkpoint, and a run
warns wherever it has to guess. A bare file takes the statistics of its layout's family, or else
needs `model.pixel_mean` and `model.pixel_std`. Its attention heads are taken to be 64 wide, unless
`model.heads` is set. Google's `.npz` runs with the exact GELU, as in timm and VPT. Hugging Face's
ViT has an epsilon of 1e-12, where timm's copy of the same weights, which the PIB authors use, has
1e-6.

The converted copy lies in `backbones/` under `$PIB_CACHE_DIR`, and may be deleted at any time. A
run refuses to open on any other weights than its own.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from pib_jax.errors import UserError
from pib_jax.models.swin import SwinSpec
from pib_jax.models.tuning import Architecture
from pib_jax.models.vit import ViTSpec
from pib_jax.models.weights import vit_npz, vit_torch
from pib_jax.models.weights.checkpoint import CheckpointFiles
from pib_jax.models.weights.families import FAMILIES, check_config
from pib_jax.models.weights.locate import about_adapter
from pib_jax.models.weights.swin_torch import SWIN_HUGGING_FACE, SWIN_TIMM, read_swin
from pib_jax.models.weights.torch_layouts import Imported, timm_pooling
from pib_jax.storage import atomic_path, cache_dir
from pib_jax.structs import Tree

CACHE_FORMAT = 2
"""In the name of each entry. Raise it whenever an importer's result or the entry's form changes."""

LAYOUTS: dict[str, Any] = {  # The first key found decides.
    "Transformer/encoder_norm/scale": vit_npz.from_google,
    "encoder.layers.0.blocks.0.layernorm_before.weight": partial(read_swin, SWIN_HUGGING_FACE),
    "layers.0.blocks.0.norm1.weight": partial(read_swin, SWIN_TIMM),
    **{f"{row.names.patches}.weight": vit_torch.from_hugging_face for row in FAMILIES.values()},
    "patch_embed.proj.weight": vit_torch.from_timm,
}
_SPECS: dict[str, Any] = {"ViTSpec": ViTSpec, "SwinSpec": SwinSpec}


def fingerprint(architecture: Architecture, params: Tree) -> str:
    """Identifies the function that a backbone computes, whatever file it came from."""
    digest = hashlib.sha256()
    for name, array in sorted(traverse_util.flatten_dict(params, sep="/").items()):
        digest.update(f"{name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array, np.float32).data)
    if dataclasses.is_dataclass(architecture):
        # Fields at their defaults are left out, so a new field leaves stored runs valid.
        for field in dataclasses.fields(architecture):
            if (value := getattr(architecture, field.name)) != field.default:
                digest.update(f"{field.name}={value}".encode())
    return digest.hexdigest()[:16]


def convert(files: CheckpointFiles, heads: int = 0) -> tuple[Imported, str]:
    """The backbone in Flax's layout, and its fingerprint."""
    cached = cache_dir("backbones") / f"v{CACHE_FORMAT}-{cache_key(files, heads)}.safetensors"
    with contextlib.suppress(OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError):
        return _read_cache(cached)  # What is missing, old or damaged is converted again.
    if "architecture" not in files.config:  # Of timm's, the tensors say more than the name.
        check_config(files.config, files.weights[0])
    tensors = files.read()
    importer = next((read for key, read in LAYOUTS.items() if tensors.enter(key)), None)
    if importer is None:
        raise UserError(
            f"{tensors.path} is not a ViT or Swin checkpoint in a layout that pib_jax knows "
            "(Hugging Face, timm, Google's .npz, or official MAE, MoCo v3, DINOv2 or Swin)."
        )
    imported = importer(tensors, files, heads)
    flat = traverse_util.flatten_dict(imported.params, sep="/")
    flat = {name: np.ascontiguousarray(array) for name, array in flat.items()}
    imported = imported._replace(params=traverse_util.unflatten_dict(flat, sep="/"))
    identity = fingerprint(imported.architecture, imported.params)
    about = {
        "kind": type(imported.architecture).__name__,
        "spec": vars(imported.architecture),
        "pixels": imported.pixels,
        "guesses": imported.guesses,
        "fingerprint": identity,
    }
    metadata = {"about": json.dumps(about), "checksum": _checksum(json.dumps(about), flat)}
    # A full or read-only cache costs time, and nothing else.
    with contextlib.suppress(OSError, safetensors.SafetensorError), atomic_path(cached) as scratch:
        safetensors.numpy.save_file(flat, scratch, metadata)
    return imported, identity


def departure(files: CheckpointFiles, architecture: Architecture) -> str:
    """Why the converted model is not the one that these files describe; or empty, if it is."""
    if files.has_adapter:
        return about_adapter(files.weights[0].parent)
    if isinstance(architecture, ViTSpec) and (pooling := timm_pooling(files)) not in ("", "token"):
        return vit_torch.about_pooling(files.weights[0], f"global_pool={pooling!r}")
    return ""


def cache_key(files: CheckpointFiles, heads: int) -> str:
    try:
        stats = [(str(path.resolve()), path.stat()) for path in files.weights]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    stamps = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    # A release that adds a field writes entries that an older one could not read.
    fields = [[field.name for field in dataclasses.fields(spec)] for spec in _SPECS.values()]
    key = json.dumps([fields, stamps, files.config, files.preprocessor, heads])
    return hashlib.sha256(key.encode()).hexdigest()[:24]


def _checksum(about: str, flat: dict[str, np.ndarray]) -> str:
    """Several times as fast as the fingerprint, so that every load can afford it."""
    crc = zlib.crc32(about.encode())
    for name in sorted(flat):
        crc = zlib.crc32(flat[name].data, zlib.crc32(f"{name}{flat[name].shape}".encode(), crc))
    return str(crc)


def _read_cache(path: Path) -> tuple[Imported, str]:
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
        flat = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if metadata["checksum"] != _checksum(metadata["about"], flat):
        logging.getLogger(__name__).warning("%s is damaged, so it is converted again.", path)
        raise ValueError(path)
    about = json.loads(metadata["about"])
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in about["spec"].items()}
    pixels = about["pixels"] and (tuple(about["pixels"][0]), tuple(about["pixels"][1]))
    params = traverse_util.unflatten_dict(flat, sep="/")
    imported = Imported(_SPECS[about["kind"]](**fields), params, pixels, about["guesses"])
    return imported, about["fingerprint"]
