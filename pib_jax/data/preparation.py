"""The work of `pib prepare`: what to fetch, and making one task ready."""

from collections.abc import Iterable
from pathlib import Path

from pib_jax.data import benchmarks, catalog, download, report
from pib_jax.data.inspection import SPLITS, inspect_listing
from pib_jax.data.sources import packed
from pib_jax.data.splits import SplitRule
from pib_jax.data.tasks import BENCHMARKS, TASKS, canonical_source, task_named
from pib_jax.errors import UserError, unknown_choice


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
        raise UserError(f"--copy-to is for benchmark tasks. For {others[0]}, copy its TFDS folder.")


def plan(sources: list[str], folder: Path, manual_dir: Path | None) -> str:
    """One line per source on what it needs, and the size of all downloads."""
    sizes: dict[str, int] = {}
    width = max(map(len, sources))
    lines = [
        f"  {source:<{width}}  {_need(source, folder, manual_dir, sizes)}" for source in sources
    ]
    total = sum(sizes.values())
    summary = (
        f"To download: {download.format_bytes(total)}. Unpacking and building take more space."
        if total
        else "Nothing of known size to download."
    )
    return "\n".join([f"Data folder: {folder}", *lines, summary])


def _need(source: str, folder: Path, manual_dir: Path | None, sizes: dict[str, int]) -> str:
    if source in TASKS and benchmarks.find_task(source, folder):
        return "present"
    name = benchmarks.builder_of(source) if source in TASKS else source.partition(":")[2]
    if name is None:
        return f"by hand. {benchmarks.archive_advice(source, folder)}"
    if name in sizes:
        return f"shares {name}"
    builder = download.make_builder(name, folder)
    if builder.is_prepared():
        return "present"
    size = sizes[name] = download.download_bytes(builder)
    steps = download.manual_steps(name, download.manual_folder(folder, manual_dir))
    amount = f", {download.format_bytes(size)}" if size else ""
    return f"{name}{amount}. {steps}" if steps else f"{name}{amount}"


def prepare(source: str, folder: Path, manual_dir: Path | None, copy_to: Path | None) -> str:
    """Builds, checks and perhaps copies one source. Returns a line about the outcome."""
    folder.mkdir(parents=True, exist_ok=True)
    found = inspect_listing(catalog.read_listing(source, str(folder), manual_dir), SplitRule())
    report.refuse_unreadable(found, source, str(folder))
    dataset = found.dataset
    counts = ", ".join(f"{len(dataset.splits[s]):,} {s}" for s in SPLITS if s in dataset.splits)
    outcome = f"ready ({dataset.variant}; {len(dataset.classes)} classes; {counts})"
    if copy_to is None:
        return outcome
    path = packed.packed_path(copy_to.expanduser().absolute(), source)
    if _fingerprint(path) != dataset.fingerprint:
        packed.write_packed(dataset, path)
    return f"{outcome}, copied to {path} ({download.format_bytes(path.stat().st_size)})"


def _fingerprint(copy: Path) -> str | None:
    try:
        return inspect_listing(packed.read_packed(copy), SplitRule()).dataset.fingerprint
    except UserError:
        return None
