"""Fetches and builds data sets with TFDS. This is the only step that needs TensorFlow."""

import contextlib
import importlib.util
import io
import logging
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from pib_jax.data.benchmarks import resume
from pib_jax.data.readers.tfds import offline_tfds
from pib_jax.errors import UserError, unknown_choice


class Manual(NamedTuple):
    """A download that TFDS cannot do by itself."""

    steps: str
    needs: tuple[str, ...] = ()  # What must be in the manual folder before a build can start.
    size: str = ""  # Of those files, which TFDS's list of downloads leaves out.


MANUAL = {
    "resisc45": Manual(
        "Download NWPU-RESISC45.rar from https://1drv.ms/u/s!AmgKYzARBl5ca3HNaHIlzp_IXjs and "
        "unpack it into {folder}, giving NWPU-RESISC45/CLASS/*.jpg.",
        ("NWPU-RESISC45",),
    ),
    "diabetic_retinopathy_detection": Manual(
        "Download the data of https://www.kaggle.com/c/diabetic-retinopathy-detection and unpack "
        "it into {folder}, giving train/, test/, sample/ and trainLabels.csv.",
        ("train", "test", "sample", "trainLabels.csv"),
        "about 96 GB",  # TFDS's catalogue gives 89.15 GiB for the original images.
    ),
    "sun397": Manual(
        "Its links are reported dead: put copies of SUN397.tar.gz and Partitions.zip in {folder}."
    ),
    "cars196": Manual("Its links are reported dead: put copies of its four files in {folder}."),
}
_RETRIES = 4  # TFDS's own ten wait over three minutes for a missing network.
# TFDS lists the files of all of a builder's configs and past versions together.
_UNUSED_FILES = {"eurosat/rgb": "EuroSATallBands.zip", "caltech101": "view"}


def _family(name: str) -> str:
    return name.partition(":")[0].partition("/")[0]


def manual_folder(folder: Path, manual_dir: Path | None = None) -> Path:
    return manual_dir or folder / "downloads" / "manual"


def manual_steps(name: str, folder: Path) -> str:
    """What the user has to fetch by hand into this folder, if anything."""
    manual = MANUAL.get(_family(name))
    return manual.steps.format(folder=folder) if manual else ""


def manual_size(name: str) -> str:
    return MANUAL.get(_family(name), Manual("")).size


def prepare_command(source: str, folder: Path, manual_dir: Path | None = None) -> str:
    manual = [f"--manual-dir={manual_dir}"] if manual_dir else []
    return shlex.join(["pib", "prepare", source, f"--root={folder}", *manual])


def make_builder(name: str, folder: Path) -> Any:
    """The TFDS builder of `NAME[/CONFIG][:VERSION]`. This touches no network."""
    with offline_tfds() as tfds:
        try:
            return tfds.builder(name, data_dir=folder)
        except tfds.core.registered.DatasetNotFoundError:
            names = tfds.list_builders(with_community_datasets=False)
            raise unknown_choice("TFDS data set", name, names) from None
        except (ValueError, AssertionError, TypeError) as error:
            raise UserError(f"TFDS cannot make {name}: {_first_line(error)}") from None


def downloads(builder: Any) -> dict[str, tuple[str, int]]:
    """The address and the bytes of each file that TFDS lists for a builder, by file name."""
    files: dict[str, tuple[str, int]] = {}
    unused = _UNUSED_FILES.get(builder.info.full_name.rpartition("/")[0], "")
    for url, info in (builder.url_infos or {}).items():
        if info.filename != unused:
            files.setdefault(info.filename or url, (url, int(info.size)))
    return files


def download_bytes(builder: Any) -> int:
    return sum(size for _, size in downloads(builder).values())


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def build(name: str, folder: Path, source: str, manual_dir: Path | None = None) -> Path:
    """Builds a data set for `source` unless it is there, and returns its directory."""
    builder = make_builder(name, folder)
    if builder.is_prepared():
        return Path(builder.data_dir)
    manual = manual_folder(folder, manual_dir)
    again, steps = prepare_command(source, folder, manual_dir), manual_steps(name, manual)
    if not all((manual / need).exists() for need in MANUAL.get(builder.name, Manual("")).needs):
        raise UserError(f"{source} needs a manual download. {steps} Then run: {again}")
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"{source} is not in {folder}, and building it needs TensorFlow. In the "
            "checkout, run `pip install '.[tfds]'`; or set data.root to a folder that has the data."
        )
    size = download_bytes(builder)
    logging.getLogger(__name__).info(
        "Building %s in %s%s.", name, folder, f" ({format_bytes(size)} to fetch)" if size else ""
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{builder.name}.lock"), offline_tfds() as tfds:
            _run(tfds, builder, folder, manual)
    except Exception as error:  # Each builder fails in its own ways.
        files = downloads(builder)
        listed = [f"  {file} from {url}" for file, (url, _) in list(files.items())[:8]]
        by_hand = [f"You can also put these files in {manual} yourself:", *listed] if files else []
        raise UserError(
            "\n".join(
                [
                    f"Could not build {source}: {_first_line(error)} {steps}".rstrip(),
                    *by_hand,
                    f"Check the network and the disk space, then run: {again}",
                    "Without a network, run that elsewhere with --copy-to=DIR, bring DIR here, "
                    "and set data.root to it.",
                ]
            )
        ) from None
    return Path(builder.data_dir)


def _run(tfds: Any, builder: Any, folder: Path, manual: Path) -> None:
    import tensorflow as tf
    from tensorflow_datasets.core.download import downloader

    with contextlib.suppress(RuntimeError):  # Too late, if the caller has used TensorFlow.
        tf.config.set_visible_devices([], "GPU")  # The GPU's memory is for training.
    config = tfds.download.DownloadConfig(manual_dir=manual, try_download_gcs=False)
    during = tfds.core.utils.temporary_assignment
    with (
        during(downloader, "MAX_RETRIES", _RETRIES),
        during(tfds.core.utils.tqdm_utils, "_active", sys.stderr.isatty()),
        contextlib.redirect_stdout(io.StringIO()),  # TFDS would print "Unknown size" there.
        resume.resuming(folder / "downloads" / builder.name),
    ):
        builder.download_and_prepare(download_config=config)


def _first_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:400].rstrip(".:") + "."
