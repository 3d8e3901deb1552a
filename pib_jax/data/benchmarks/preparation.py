"""Which data is missing, and the work of `pib prepare`: making it ready."""

import logging
from collections.abc import Iterable
from pathlib import Path

from pib_jax.data import catalog
from pib_jax.data.benchmarks import download, local
from pib_jax.data.benchmarks.tasks import BENCHMARKS, TASKS, canonical_source, task_named
from pib_jax.data.checks import report
from pib_jax.data.inspection import inspect_listing
from pib_jax.data.readers import packed, tfds
from pib_jax.data.splits import SplitRule
from pib_jax.errors import UserError, unknown_choice
from pib_jax.storage import local_path

logger = logging.getLogger(__name__)


def expand(names: Iterable[str]) -> list[str]:
    """The sources that these benchmarks and tasks stand for, each once."""
    sources: list[str] = []
    for name in names:
        if name.lower() in BENCHMARKS:
            sources += BENCHMARKS[name.lower()]
        elif canonical_source(name) in TASKS or name.startswith(catalog.TFDS_PREFIX):
            catalog.locate(name)
            sources.append(canonical_source(name))
        elif task := task_named(name):
            sources.append(task)  # Tasks that share a name share their download too.
        else:
            raise unknown_choice("task or benchmark", name, (*BENCHMARKS, *TASKS))
    return list(dict.fromkeys(sources))


def check_copyable(sources: Iterable[str]) -> None:
    if others := [source for source in sources if source not in TASKS]:
        raise UserError(f"--copy_to is for benchmark tasks. For {others[0]}, copy its TFDS folder.")


def missing(sources: Iterable[str], root: str = "") -> dict[str, str]:
    """For each `data.source` that is not on this machine, some sentences on what to do.

    `root` is `data.root`. This uses no network, reads no image and writes nothing.
    """
    return {s: advice for s in sources if (advice := _advice(canonical_source(s), root))}


def warn_of_idle_gpus(sources: Iterable[str], root: str) -> None:
    for advice in missing(sources, root).values():
        logger.warning("This job's GPUs will be idle during a download. %s", advice)


def _advice(source: str, root: str) -> str:
    try:
        if source not in TASKS and not source.startswith(catalog.TFDS_PREFIX):
            catalog.locate(source)
            return ""
        if local.find_task(source, folder := tfds.data_dir(root)):
            return ""
        if (name := local.builder_of(source)) is None:
            return f"{source} is not in {folder}. {local.archive_advice(source, folder)}"
        _, amount, steps = _download(name, folder, None)
    except UserError as error:
        return str(error)
    return (
        f"{source} is not in {folder}{f' ({amount})' if amount else ''}. "
        f"{f'{steps} Then run' if steps else 'Run'} `{download.prepare_command(source, folder)}`."
    )


def _download(name: str, folder: Path, manual_dir: Path | None) -> tuple[int, str, str]:
    """The bytes that a builder fetches, the amount in words, and the steps that are the user's."""
    manual = download.manual(name)
    size = download.download_bytes(download.make_builder(name, folder))
    amounts = [manual.size and f"{manual.size} by hand", size and download.format_bytes(size)]
    steps = manual.steps.format(folder=download.manual_folder(folder, manual_dir))
    return size, " and ".join(map(str, filter(None, amounts))), steps


def fetch(source: str, root: str) -> None:
    """Downloads and builds a source, unless it is there."""
    if missing([source], root):
        catalog.read_listing(source, root)


def plan(sources: list[str], folder: Path, manual_dir: Path | None) -> str:
    """One line per source on what it needs, and the size of all downloads."""
    sizes: dict[str, int] = {}
    lines, width = [f"Data folder: {folder}"], max(map(len, sources))
    for source in sources:
        if local.find_task(source, folder):
            need = "present"
        elif (name := local.builder_of(source)) is None:
            need = f"by hand. {local.archive_advice(source, folder)}"
        elif name in sizes:
            need = f"shares {name}"
        else:
            sizes[name], amount, steps = _download(name, folder, manual_dir)
            need = name + (amount and f", {amount}") + (steps and f". {steps}")
        lines.append(f"  {source:<{width}}  {need}")
    summary = "Nothing of known size to download."
    if total := sum(sizes.values()):
        more = "Files fetched by hand, unpacking and building take more space."
        summary = f"To download: {download.format_bytes(total)}. {more}"
    return "\n".join([*lines, summary])


def prepare(source: str, folder: Path, manual_dir: Path | None, copy_to: Path | None) -> str:
    """Builds, checks and perhaps copies one source. Returns a line about the outcome."""
    folder.mkdir(parents=True, exist_ok=True)
    found = inspect_listing(catalog.read_listing(source, str(folder), manual_dir), SplitRule())
    report.refuse_unreadable(found, source, str(folder))
    dataset = found.dataset
    counts = ", ".join(f"{size:,} {s}" for s, size in dataset.sizes.items() if s != "trainval")
    outcome = f"ready ({dataset.variant}; {len(dataset.classes)} classes; {counts})"
    if copy_to is None:
        return outcome
    path = packed.packed_path(local_path(copy_to).absolute(), source)
    if _fingerprint(path) != dataset.fingerprint:
        packed.write_packed(dataset, path)
    return f"{outcome}, copied to {path} ({download.format_bytes(path.stat().st_size)})"


def _fingerprint(copy: Path) -> str | None:
    try:
        return inspect_listing(packed.read_packed(copy), SplitRule()).dataset.fingerprint
    except UserError:
        return None
