"""The groups that the user gives: by a column, by a pattern on the paths, or in a file."""

import csv
import io
import os
import re
from pathlib import Path

from pib_jax.data.checks.groups import clusters
from pib_jax.data.dataset import Listing
from pib_jax.data.readers.column_names import called
from pib_jax.data.readers.group_columns import most_groups
from pib_jax.data.readers.text import read_text
from pib_jax.data.reading import NONE, collecting_remarks
from pib_jax.errors import UserError
from pib_jax.storage import local_path


def with_given_groups(listing: Listing) -> Listing:
    """Applies `data.group`, and judges a column that was taken for the group unasked."""
    given, column, table = listing.reading.group, listing.group_name, listing.table
    if not listing.is_own:
        listing.reading.refuse_unused(listing.name, "group")
    elif given not in ("", NONE) and not called([column], given):
        if not given.lower().endswith(".csv"):
            return listing.with_given_groups(_by_pattern(listing), f"match of {given}")
        # The file adds to the column, and does not replace it.
        joined = clusters(len(table), table["given_group"], _from_file(listing))
        return listing.with_given_groups(joined, column or f"group in {Path(given).name}")
    elif column and not given and (inventory := listing.inventory):
        keys = [group or row for row, group in enumerate(table["given_group"])]
        follows = not listing.outputs and most_groups(table["label"].tolist(), keys) == 1
        if called([column], "group") and follows:
            inventory.layout.append(f"no groups in {column!r}, which only follows the labels")
            return listing.with_given_groups("", "")
        inventory.layout.append(f"groups in {column!r}, unless you set data.group={NONE}")
    return listing


def _by_pattern(listing: Listing) -> list[str]:
    reading = listing.reading
    try:
        pattern = re.compile(reading.group)
    except re.error as error:
        raise UserError(f"data.group is neither a column nor a pattern ({error}).") from None

    def group_of(path: str) -> str:
        if match := pattern.search(path):
            return "\0".join(match.groups("")) or match[0]
        if reading.optional:
            return ""
        raise UserError(
            f"data.group={reading.group} is not a column, and as a regular expression it does not "
            f"match {path}. For names such as part7_shot2.jpg, write '(part\\d+)_'."
        )

    return [group_of(path.replace(os.sep, "/")) for path in listing.relative_paths(listing.table)]


def _from_file(listing: Listing) -> list[str]:
    """Such as the `images.csv` or `duplicates.csv` of `pib check`."""
    if listing.reading.optional:
        return []
    path = local_path(listing.reading.group)
    with collecting_remarks():
        rows = csv.DictReader(io.StringIO(read_text(path)), restval="")
    if not {"path", "group"} <= set(rows.fieldnames or ()):
        raise UserError(f"data.group: {path} must start with the row path,group.")
    known = {
        str(Path(listing.root or "", row["path"])): row["group"] for row in rows if row["group"]
    }
    if unknown := known.keys() - set(listing.table["path"]):
        raise UserError(f"data.group: {path} lists {min(unknown)}, which is not in the data.")
    return [known.get(name, "") for name in listing.table["path"]]
