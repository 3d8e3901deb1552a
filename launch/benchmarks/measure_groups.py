"""What the inferred groups do to ten drawn splits of a data set, for docs/results.md.

It gives a linear probe's mean test accuracy with the groups and with none. With `--parts`, a table
of each image's `path` and true `part`, it also gives the share of held-out images that leak.
"""

import argparse
import csv
import logging
from pathlib import Path

import numpy as np

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.reading import NONE, Reading
from pib_jax.engine import runtime

SEEDS = range(10)


def measure(source: str, parts: dict[str, str], image_size: int) -> None:
    runtime.prepare_process()
    from pib_jax.analysis.audit import Embedder
    from pib_jax.evaluation.probe import USUAL_C
    from pib_jax.targets.classification import Classification

    listing = read_listing(source)
    features = Embedder("dinov2_s14", image_size, 0)(listing.images)
    target = Classification(listing.classes)
    for name, how in (("Inferred", Reading()), ("None", Reading(group=NONE, near_copies=False))):
        listing, right, balanced, leaked = read_listing(source, reading=how), [], [], []
        for seed in SEEDS:
            dataset = open_dataset(source, split_seed=seed, listing=listing)
            train, val, test = (dataset.rows[split] for split in ("train", "val", "test"))
            head = target.fit_head(features[train["record"]], train["label"], USUAL_C, False)
            logits = features[test["record"]] @ head["kernel"] + head["bias"]
            right.append((hits := logits.argmax(axis=1) == test["label"]).mean())
            balanced.append(np.mean([hits[test["label"] == k].mean() for k in set(test["label"])]))
            known = {parts.get(path) for path in dataset.relative_paths(train)} - {None}
            held_out = dataset.relative_paths(np.concatenate([val, test]))
            leaked.append(np.mean([parts.get(path) in known for path in held_out]))
        print(
            f"{name}: {len(set(dataset.table['group'])):,} groups, accuracy {np.mean(right):.2%}, "
            f"balanced {np.mean(balanced):.2%}" + f", leaked {np.mean(leaked):.1%}" * bool(parts)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--parts", type=Path)
    parser.add_argument("--image_size", type=int, default=112)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = csv.DictReader(args.parts.read_text().splitlines()) if args.parts else ()
    measure(args.source, {row["path"]: row["part"] for row in rows}, args.image_size)
