"""Fetches and builds data sets with TFDS. This is the only step that needs TensorFlow."""

import contextlib
import functools
import io
import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from pib_jax.data.benchmarks import transfer
from pib_jax.data.benchmarks.tasks import VTAB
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
# Copies of files whose own host is often down. This is the one that torchvision fetches.
MIRRORS = {
    "EuroSAT.zip": "https://huggingface.co/datasets/torchgeo/eurosat/resolve/"
    "c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip"
}
_TIMEOUT_SECONDS = 60  # For the files that are left to TFDS.
# TFDS lists the files of all of a builder's configs and past versions together.
_UNUSED_FILES = {"eurosat/rgb": "EuroSATallBands.zip", "caltech101": "view"}


def manual(name: str) -> Manual:
    """What the user has to fetch by hand for the builder `NAME[/CONFIG][:VERSION]`."""
    return MANUAL.get(name.partition(":")[0].partition("/")[0], Manual(""))


def manual_folder(folder: Path, manual_dir: Path | None = None) -> Path:
    return manual_dir or folder / "downloads" / "manual"


def prepare_command(source: str, folder: Path, manual_dir: Path | None = None) -> str:
    manual = [f"--manual_dir={manual_dir}"] if manual_dir else []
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


def downloads(builder: Any) -> dict[str, tuple[str, Any]]:
    """The address and the `UrlInfo` of each file that TFDS lists for a builder, by file name."""
    unused = _UNUSED_FILES.get(builder.info.full_name.rpartition("/")[0], "")
    files: dict[str, tuple[str, Any]] = {}
    for url, info in (builder.url_infos or {}).items():
        if info.filename != unused:
            files.setdefault(info.filename or url, (url, info))  # Later ones are past addresses.
    return files


def download_bytes(builder: Any) -> int:
    return sum(int(info.size) for _, info in downloads(builder).values())


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def build(name: str, folder: Path, source: str, manual_dir: Path | None = None) -> None:
    builder = make_builder(name, folder)
    by_hand, again = manual_folder(folder, manual_dir), prepare_command(source, folder, manual_dir)
    steps = manual(name).steps.format(folder=by_hand)
    if not all((by_hand / need).exists() for need in manual(name).needs):
        raise UserError(f"{source} needs a manual download. {steps} Then run: {again}")
    _start_tensorflow(f"{source} is not in {folder}")
    size = download_bytes(builder)
    logging.getLogger(__name__).info(
        "Building %s in %s%s.", name, folder, f" ({format_bytes(size)} to fetch)" if size else ""
    )
    try:
        (fetched := folder / "downloads" / builder.name).mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{builder.name}.lock"), offline_tfds() as tfds:
            _collect_files(name, builder, fetched, by_hand)
            _run(tfds, builder, fetched)
    except Exception as error:  # Each builder fails in its own ways.
        files = [f"  {file} from {url}" for file, (url, _) in downloads(builder).items()][:8]
        lines = [
            f"Could not build {source}: {_first_line(error)} {steps}".rstrip(),
            *([f"You can also put these files in {by_hand} yourself:", *files] if files else []),
            f"Check the network and the disk space, then run: {again}",
            "Without a network, run that elsewhere with --copy_to=DIR, bring DIR here, and set "
            "data.root to it.",
        ]
        raise UserError("\n".join(lines)) from None


def _start_tensorflow(occasion: str) -> None:
    try:
        with offline_tfds():
            import tensorflow as tf
    except Exception as error:  # Beside a NumPy that it does not know, it raises anything.
        cause = f"fails to import beside NumPy {np.__version__} ({_first_line(error)[:-1]})"
        if isinstance(error, ModuleNotFoundError) and error.name == "tensorflow":
            cause = "is not installed"
        raise UserError(
            f"{occasion}, and building it needs TensorFlow, which {cause}. In the checkout, run "
            "`pip install '.[tfds]'`, which picks versions that work together; or set data.root "
            "to a folder that has the data."
        ) from None
    with contextlib.suppress(RuntimeError):  # Too late, if the caller has used TensorFlow.
        tf.config.set_visible_devices([], "GPU")  # The GPU's memory is for training.


def _collect_files(name: str, builder: Any, fetched: Path, by_hand: Path) -> None:
    """Fills the one folder that TFDS takes files from: with links to the user's, and downloads."""
    for link in filter(Path.is_symlink, fetched.iterdir()):
        link.unlink()
    for path in by_hand.glob("*"):
        if not (fetched / path.name).exists():
            (fetched / path.name).symlink_to(path.absolute())
    if len(builder.BUILDER_CONFIGS) > 1 and name not in (task.builder for task in VTAB.values()):
        return  # Only TFDS knows which of the listed files this config needs.
    notes = [*fetched.glob("*.INFO"), *fetched.parent.glob("*.INFO")]  # On TFDS's own downloads.
    cached = "".join(note.read_text() for note in notes if note.with_suffix("").exists())
    for file, (url, info) in downloads(builder).items():
        # Google Drive answers with a form to fill in.
        plain = info.filename and url.startswith("http") and "//drive.google.com/" not in url
        if plain and info.checksum not in cached and not (fetched / file).exists():
            urls = [url, MIRRORS[file]] if file in MIRRORS else [url]
            transfer.fetch(urls, fetched / file, int(info.size), info.checksum)


def _run(tfds: Any, builder: Any, fetched: Path) -> None:
    """TFDS verifies the files that it is handed, and fetches any others itself."""
    from requests import Session

    config = tfds.download.DownloadConfig(
        manual_dir=fetched, extract_dir=fetched / "extracted", try_download_gcs=False
    )
    timed = functools.partialmethod(Session.request, timeout=_TIMEOUT_SECONDS)
    tfds.display_progress_bar(sys.stderr.isatty())
    try:
        with (
            tfds.core.utils.temporary_assignment(Session, "request", timed),
            contextlib.redirect_stdout(io.StringIO()),  # TFDS would print "Unknown size" there.
        ):
            builder.download_and_prepare(download_config=config)
    finally:
        for abandoned in fetched.glob("*.tmp.*"):  # TFDS never returns to these.
            shutil.rmtree(abandoned, ignore_errors=True)


def _first_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:800].rstrip(".:") + "."
