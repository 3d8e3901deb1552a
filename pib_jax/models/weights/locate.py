"""From a short name, a Hub id or a path to files on this machine. Imports no JAX.

`model.backbone` takes a short name, a Hugging Face Hub id (`OWNER/NAME` or `OWNER/NAME@REVISION`),
or a local folder or file. None needs PyTorch. MoCo v3 is not on the Hub, so its error gives the
command that fetches the authors' file.

A ViT takes any image size that is a multiple of its patch. Swin takes only squares that divide into
whole windows, and the error lists the nearest sizes.
"""

import contextlib
import os
import re
import shlex
from pathlib import Path

from pib_jax.errors import UserError, unknown_choice
from pib_jax.models.published import BACKBONES, Published
from pib_jax.models.weights.families import check_config
from pib_jax.storage import cache_dir, local_path, read_json

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?")
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
MODEL_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json")
CONFIG_FILES = (*MODEL_CONFIGS, ADAPTER_FILES[0])
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt", ".npz")


def is_path(name: str) -> bool:
    """Whether `name` means a file or folder. A short name wins over a folder of that name."""
    return name not in BACKBONES and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (never raise)


def locate(name: str, download: bool = True) -> Path:
    """The checkpoint's file or folder, downloaded from the Hub if need be."""
    if is_path(name):
        return local_path(name)
    if name in BACKBONES:
        return _published(name, BACKBONES[name], download)
    if _HUB_ID.fullmatch(name) and not name.endswith(SUFFIXES) and not Path(name).parent.is_dir():
        remedy = "Check the id and the network, or give a local folder instead."
        return _from_hub(name, remedy, download)
    if "/" in name or name.endswith(SUFFIXES):
        raise UserError(f"model.backbone: there is no file or folder {name}.")
    raise UserError(
        f"{unknown_choice('model.backbone', name, BACKBONES)} Or give a Hub id or a path."
    )


def about_adapter(where: object) -> str:
    return (
        f"{where} holds an adapter ({ADAPTER_FILES[0]}), which pib_jax does not apply. Merge it "
        "with peft's `merge_and_unload()`, save that model in a new folder, and give the folder."
    )


def _published(name: str, row: Published, download: bool) -> Path:
    # The Hub's copy comes first: its LayerNorm epsilon can differ, and runs were trained with it.
    if row.hub and (cached := _snapshot(row.hub, offline=True)):
        return cached
    remedy = "Check the network, or copy that folder here and set model.backbone to its path."
    if row.official:
        saved = cache_dir("downloads") / row.official.rsplit("/", 1)[1]
        if saved.is_file():
            return saved
        fetch = shlex.join(["curl", "-fL", "--create-dirs", "-o", str(saved), row.official])
        remedy = f"Fetch the authors' file ({row.licence}), then run this again:\n  {fetch}"
    if not row.hub:
        raise UserError(f"The weights of {name} are not on the Hugging Face Hub. {remedy}")
    return _from_hub(row.hub, remedy, download)


def _from_hub(hub_id: str, remedy: str, download: bool) -> Path:
    """What is already on disk needs no network, unless its pixel statistics may be missing."""
    repo, cached = hub_id.partition("@")[0], _snapshot(hub_id, offline=True)
    whole = cached and (repo.startswith("timm/") or (cached / "preprocessor_config.json").exists())
    if cached and (whole or not download):
        return cached
    if not download:
        raise UserError(f"{repo} has yet to be downloaded from the Hugging Face Hub.")
    try:
        if (config := _download(hub_id) / "config.json").exists():  # Refuses before the weights.
            check_config(read_json(config), repo)
        elif config.with_name(ADAPTER_FILES[0]).exists():
            raise UserError(about_adapter(repo))
        folder = _snapshot(hub_id, offline=False)
    except UserError:
        raise
    except Exception as error:  # The client's errors share no base across its versions.
        if cached:
            return cached
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError):
            raise UserError(
                f"{repo} is a gated model. Ask for access at https://huggingface.co/{repo}, and "
                "then log in with `hf auth login`, or set HF_TOKEN."
            ) from None
        cause = (str(error) or repr(error)).splitlines()[0][:160]
        raise UserError(
            f"Cannot download {repo} from the Hugging Face Hub ({cause}). {remedy}"
        ) from None
    if folder is None:
        raise UserError(f"{repo} on the Hugging Face Hub holds no weights that pib_jax reads.")
    return folder


def _download(hub_id: str, *weights: str, offline: bool = False) -> Path:
    """The folder with the repository's configs, and the files that match `weights`."""
    import huggingface_hub

    (repo, _, revision), wanted = hub_id.partition("@"), [*CONFIG_FILES, *weights]
    folder = huggingface_hub.snapshot_download(
        repo, revision=revision or None, allow_patterns=wanted, local_files_only=offline
    )
    return Path(folder)


def _snapshot(hub_id: str, offline: bool) -> Path | None:
    for weights in ("model*.safetensors*", "pytorch_model.bin"):  # A pickle is the last resort.
        with contextlib.suppress(*[Exception] if offline else []):
            folder = _download(hub_id, weights, offline=offline)
            if (folder / "config.json").exists() and any(folder.glob(weights)):
                return folder
    return None
