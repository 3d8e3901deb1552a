"""A comparison of two runs, as text, a page and a table."""

from pathlib import Path
from typing import Any

from pib_jax import outputs
from pib_jax.analysis.compare import CHANGES, Comparison
from pib_jax.evaluation import threshold_text
from pib_jax.evaluation.explanation import gallery
from pib_jax.pages import figures, html, text
from pib_jax.targets import rates

_PAGE, _TABLE = "comparison.html", "changes.csv"
_COLUMNS = ("path", "label", "before", "after", "change", "confidence_before", "confidence_after")
_HEADER = ("Class", "Images", "Before", "After", "Points", "p")
_TILES, _LISTED_CLASSES, _LISTED_IMAGES = 24, 20, 10

Record = dict[str, Any]


def check_output(output: Path) -> None:
    outputs.check(output, _PAGE, _TABLE)


def sentences(record: Record) -> list[str]:
    before, after = record["runs"]
    shared, everything = record["shared_classes"], record["all_classes"]
    lines = [
        f"Before: {before}. After: {after}.",
        f"{everything['images']:,} images of {record['data']} are new to both; "
        f"{record['left_out']:,} others were left out.",
    ]
    if not shared or shared["images"] == everything["images"]:
        lines.append(_verdict("The accuracy", everything))
    else:
        among = f"On the {shared['images']:,} images of classes that both know"
        lines.append(_verdict(f"{among}, the accuracy", shared))
        first, second = map(rates.show, everything["accuracy"])
        lines.append(f"On all of the images, it goes from {first} to {second}.")
    if (choices := record["shared_choices"]) != shared:
        lines.append(_verdict("If both may name only the classes that both know, it", choices))
    for when, point in zip(("Before", "After"), record["operating_points"], strict=True):
        if point:
            cost = threshold_text.of_cost(point["cost"])
            lines.append(f"{when}, at its operating point for {point['target']}: {cost}.")
    return lines


def _verdict(subject: str, pair: Record) -> str:
    first, second = map(rates.show, pair["accuracy"])
    outcome, unit = "That could be chance", ", counting groups" * (pair["unit"] == "groups")
    if pair["p_value"] < 0.05:
        outcome = f"The second run is {'better' if pair['groups_won'] > 0 else 'worse'}"
        outcome += " by groups of images" * (pair["groups_won"] * pair["difference"] <= 0)
    return (
        f"{subject} goes from {first} to {second}: "
        f"{pair['mended']:,} mended and {pair['broken']:,} broken{unit}. {outcome} "
        f"(McNemar's test, p = {pair['p_value']:.2g})."
    )


def _class_rows(record: Record) -> list[list[str]]:
    rows = []
    for name, pair in record["by_class"].items():
        both = zip(pair["accuracy"], pair["known"], strict=True)
        recalls = [f"{rate['percent']:.1f}%" if known else "unknown" for rate, known in both]
        change = [f"{pair['difference']:+.1f}", f"{pair['p_value']:.2g}"]
        rows.append(
            [name, f"{pair['images']:,}", *recalls, *(change if all(pair["known"]) else ["", ""])]
        )
    return rows


def as_text(record: Record) -> str:
    rows, changed, half = _class_rows(record), record["changed"], _LISTED_CLASSES // 2
    lines = [*sentences(record), "", "Recall by class, the largest loss first:"]
    if len(rows) > _LISTED_CLASSES:
        rows = [*rows[:half], [f"({len(rows) - 2 * half} more)"], *rows[-half:]]
    for name, *cells in (_HEADER, *rows):
        lines.append(f"{figures.shorten(name):<28}{''.join(f'{c:>9}' for c in cells)}".rstrip())
    lines += ["", f"{len(changed):,} label(s) changed{':' * bool(changed) or '.'}"]
    lines += [
        "  {change}: {path}, {before} to {after}".format(**r) for r in changed[:_LISTED_IMAGES]
    ]
    return "\n".join(lines + ["  ... --output=DIR lists all."] * (len(changed) > _LISTED_IMAGES))


def write(comparison: Comparison, record: Record, output: Path) -> Path:
    """Returns the page."""
    parts: list[str] = [html.tag("p", line) for line in sentences(record)]
    parts += [
        html.tag("h2", "Recall by class, the largest loss first"),
        html.table(_HEADER, _class_rows(record)),
        html.tag("p", "Among many classes, about one in twenty has p below 0.05 by chance."),
    ]
    captions = (
        "Labelled {label}",
        "Before: {before}, {confidence_before:.0%}",
        "After: {after}, {confidence_after:.0%}",
    )
    rows = dict(zip(comparison.changed, record["changed"], strict=True))
    for kind in CHANGES:
        if chosen := [index for index in rows if rows[index]["change"] == kind]:
            shown = {i: [line.format(**rows[i]) for line in captions] for i in chosen[:_TILES]}
            count = f"{_TILES} of " * (len(chosen) > _TILES) + f"{len(chosen):,}"
            parts.append(html.tag("h2", f"Changed and {kind}: {count}"))
            parts.append(gallery(comparison.source, shown))
    parts.append(
        html.tag("p", html.link(_TABLE, _TABLE), " lists every image whose label changed.")
    )
    title = " and ".join(run.folder.path.name for run in comparison.runs)
    html.write_page(output / _PAGE, f"{title} on the same images", *parts)
    text.write_csv(output / _TABLE, _COLUMNS, record["changed"])
    return output / _PAGE
