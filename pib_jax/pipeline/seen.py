"""Which pictures of some data a run has seen, even if they were resized or saved again."""

from typing import NamedTuple

import numpy as np

from pib_jax.data import catalog
from pib_jax.data.balance import is_benchmark
from pib_jax.data.copies import copies_in
from pib_jax.data.dataset import Dataset
from pib_jax.store.run_folder import RunFolder

_ONLY_EXACT = (
    "Some images that the model learnt from could not be opened, so only exact copies of those "
    "were looked for."
)


class Seen(NamedTuple):
    digests: np.ndarray
    cautions: list[str]  # For beside a score on that data.


def seen_in(
    dataset: Dataset, run: RunFolder, digests: np.ndarray | None = None, own: Dataset | None = None
) -> Seen:
    """Adds their near-copies in `dataset` to the digests, by default of all that the run has seen.

    `own` is the run's data, if it is open. The runs that it started from are asked for the rest.
    """
    digests = run.images.seen() if digests is None else digests
    # The data's own groups already hold the near-copies of the images that it has.
    wanted, asked = np.setdiff1d(digests, dataset.table["digest"]), set()
    if is_benchmark(dataset):
        return Seen(digests, [])
    while len(wanted) and run.started and run.path not in asked:
        settings = run.settings()
        source, workers = settings["data.source"], settings["data.workers"]
        if not (settings["data.near_copies"] and run.images.are_own()):
            return Seen(digests, [])
        known = own or run.images.in_place(catalog.source_path(source), workers)
        if known and len(found := np.intersect1d(wanted, known.table["digest"])):
            digests = np.union1d(digests, copies_in(dataset, known, found, workers))
            wanted = np.setdiff1d(wanted, found)
        asked.add(run.path)
        run, own = RunFolder(settings["train.init_from"] or run.path), None
    return Seen(digests, [_ONLY_EXACT] * bool(len(wanted)))
