"""When a held-out split would be too small to say much, and the folds that take its place.

Splits that the data lacks are drawn for each class with `data.split_seed`, whatever the files are
called. The `tuned` recipe gives validation and test 20% each of under 500 images, and otherwise
15%, up to about 1,500 images. Each class keeps at least two images or groups for training.

It cross-validates instead if there are at most 10,000 images outside your test split, two classes
have three groups or more, and one of these holds:

- The validation split would have under 100 groups, where a single image counts as a group.
- It would have under 45 groups outside its largest class, too few to promise a recall of 95%.
- The drawn test split would give a balanced accuracy that is no surer than an accuracy on 100
  images.

Your own test split always stays. So does your validation split if there is no test split, or if the
target is a number and that split has 20 groups. Benchmarks, suites and the scikit-learn estimators
keep a split. So does a run that sets `data.val_fraction`, `data.test_fraction`, `data.folds`,
`data.shots`, `data.train_split=trainval`, `train.select=best` or `train.test=False`.
"""

import dataclasses

import numpy as np

from pib_jax.data.balance import is_benchmark
from pib_jax.data.cache import digest
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.reading import NUMBER
from pib_jax.data.splits import (
    EarlierSplit,
    SplitRule,
    classes_tested,
    divisible,
    outsized,
    owners_of,
    stratify,
)
from pib_jax.data.table import UNSPLIT, distinct_within, members
from pib_jax.errors import UserError

USUAL_FOLDS = 5
ONLY_TRAINS, _UNPLACED = -1, -2
_LEAST_GROUPS = 100  # With fewer, a score's interval can reach ten points each way.
_LEAST_OF_RARER = 45  # What a promised recall of 95% takes.
_LEAST_FOR_NUMBERS = 20  # From here on, a 90% interval need not reach past the 95th percentile.
_LEAST_OF_CLASS = 3  # Groups. Two such classes fill the folds.
_MOST_IMAGES = 10_000  # Each is scored by every candidate, which would take the time to train.


def folds_for(listing: Listing, rule: SplitRule | None, earlier: EarlierSplit | None) -> int:
    """How many suit this data, or 0 if a split does. `rule` would draw the missing splits."""
    table = listing.table
    given = set(splits := table["given_split"].copy())
    pool = table[~np.isin(splits, ("test", "trainval"))]
    # The user may have kept subjects apart that nothing shows. Only a test split would tell.
    if is_benchmark(listing) or ("val" in given and "test" not in given):
        return 0
    if earlier and any(earlier.places(listing.relative_paths(pool), pool["digest"])):
        return earlier.folds
    if not 0 < len(pool) <= _MOST_IMAGES or len(classes_tested(pool, _LEAST_OF_CLASS)) < 2:
        return 0
    if rule:
        splits[divisible(table)] = stratify(table[divisible(table)], rule)
    val, test = (_groups_by_class(table[splits == split]) for split in ("val", "test"))
    # Numbers promise no recall, and gain most from the steps that folds would take.
    if listing.form == NUMBER and "test" in given:
        return USUAL_FOLDS * bool(val.sum() < _LEAST_FOR_NUMBERS)
    small = val.sum() < _LEAST_GROUPS or val.sum() - val.max(initial=0) < _LEAST_OF_RARER
    if UNSPLIT in given and len(test):  # A rare class counts as much as any in balanced accuracy.
        small |= len(test) ** 2 / (1 / test).sum() < _LEAST_GROUPS
    return USUAL_FOLDS * bool(small)


def _groups_by_class(table: np.ndarray) -> np.ndarray:
    if not len(table):
        return np.zeros(0, int)
    first = np.unique(table["group"], return_index=True)[1]
    return np.unique(owners_of(table)[first], return_counts=True)[1]


def with_folds(
    dataset: Dataset,
    folds: int,
    seed: int,
    earlier: EarlierSplit | None = None,
    hard_cases: frozenset[str] = frozenset(),
) -> Dataset:
    """The training and validation images all train, and each group gets a fold.

    An image that `earlier` has met keeps its fold there, or only trains. So do `hard_cases`.
    """
    table = dataset.table
    rows = table[pool := np.isin(table["split"], ("train", "val"))]
    if (count := len(set(rows["group"]))) < folds:
        raise UserError(
            f"{folds} folds need as many images or groups of images, and there are {count}. "
            "Lower data.cross_validate, or set it to 0."
        )
    places = np.full(len(rows), _UNPLACED)
    if earlier:
        learnt = (name for name, split in earlier.by_name.items() if split != "test")
        known = dict[bytes | str, int].fromkeys(
            [*learnt, *earlier.fold_of, *earlier.seen.tolist()], ONLY_TRAINS
        )
        known |= earlier.fold_of if earlier.folds == folds else {}
        named = zip(rows["digest"].tolist(), dataset.relative_paths(rows), strict=True)
        places[:] = [known.get(content, known.get(name, _UNPLACED)) for content, name in named]
    hard = np.array([path in hard_cases for path in rows["path"]])
    places[(outsized(rows) | hard) & (places == _UNPLACED)] = ONLY_TRAINS
    fold = np.full(len(table), ONLY_TRAINS)
    fold[pool] = _deal(rows, places, folds, seed)
    folded = dataset.with_columns(
        split=np.where(pool, "train", table["split"]), fold=fold, trainval=False
    )
    return withdrawn(dataclasses.replace(folded, folds=folds), np.zeros(len(table), bool))


def _deal(table: np.ndarray, places: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Large groups go first, each to the fold with the fewest images of its rarest class.

    The order comes from the images and the seed, so renaming files changes nothing.
    """
    labels, owners, fold = table["label"], owners_of(table), places.copy()
    lots = [digest(b"%d " % seed + content) for content in table["digest"].tolist()]
    groups = sorted(members(table["group"]), key=lambda g: (-len(g), min(lots[i] for i in g)))
    for group in groups:
        if known := set(places[group]) - {_UNPLACED}:  # A new photo may join two old groups.
            fold[group] = known.pop() if len(known) == 1 else ONLY_TRAINS
    counts = np.zeros((labels.max() + 1, folds), int)
    np.add.at(counts, (labels[fold >= 0], fold[fold >= 0]), 1)
    totals = counts.sum(axis=0)
    for group in (group for group in groups if fold[group[0]] == _UNPLACED):
        fold[group] = chosen = np.lexsort((totals, counts[owners[group[0]]]))[0]
        np.add.at(counts[:, chosen], labels[group], 1)
        totals[chosen] += len(group)
    return fold


def withdrawn(dataset: Dataset, rows: np.ndarray) -> Dataset:
    """These rows of the table only train, with their groups.

    So does a class that lies within one fold, since the model without that fold cannot name it.
    """
    table = dataset.table
    groups, labels, trains = table["group"], table["label"], table["split"] == "train"
    fold = np.where(np.isin(groups, groups[rows]), ONLY_TRAINS, table["fold"])
    places = distinct_within(labels[trains], fold[trains], labels.max() + 1)
    fold[np.isin(groups, groups[trains & (places[labels] == 1)])] = ONLY_TRAINS
    if len(set(fold) - {ONLY_TRAINS}) < 2:
        raise UserError(
            "Too few images can be held out to cross-validate. Each must be of a class with two "
            "groups, and any starting model must not have learnt from its group. Add images, leave "
            "out train.init_from, or set data.cross_validate=0 and do without a score."
        )
    return dataset.with_columns(fold=fold)
