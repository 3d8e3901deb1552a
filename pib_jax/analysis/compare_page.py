"""A comparison of two runs, as text, a page and a table."""

from pathlib import Path
from typing import Any

from pib_jax import outputs
from pib_jax.analysis.compare import CHANGES, Comparison
from pib_jax.evaluation import threshold_text
from pib_jax.evaluation.explanation import gallery
from pib_jax.evaluation.score_text import coverage
from pib_jax.pages import figures, html, text
from pib_jax.pages.names import shown, shown_paths
from pib_jax.store.headline import MEASURES, measure_name, show, show_ends
from pib_jax.targets import rates

PAGE, TABLE = "comparison.html", "changes.csv"
_COLUMNS = ("path", "label", "before", "after", "change", "confidence_before", "confidence_after")
_HEADER = ("Class", "Images", "Before", "After", "Points", "p")
_WIDTHS = (7, 24, 24, 8, 9)
_TILES, _LISTED_CLASSES, _LISTED_IMAGES = 24, 20, 10

Record = dict[str, Any]


def check_output(output: Path) -> None:
    outputs.check(output, PAGE, TABLE)


def sentences(record: Record) -> list[str]:
    """The headline comes first."""
    shared, everything = record["shared_classes"], record["all_classes"]
    some = bool(shared) and shared["images"] < everything["images"]
    subject = (
        f"On the {shared['images']:,} images of classes that both know, the" if some else "The"
    )
    lines = [_verdict(f"{subject} accuracy", shared or everything)]
    headline = record["headline"]
    if (measure := headline["after"]["measure"]) != "accuracy":
        lines.insert(0, gap_verdict(f"{subject} {measure_name(measure)}", headline))
    lines[0] += f" It covers {coverage(headline['after'], headline['classes'])}."
    lines += headline["cautions"]
    if some:
        first, second = map(rates.show, everything["accuracy"])
        lines.append(f"On all of the images, the accuracy goes from {first} to {second}.")
    if (choices := record["shared_choices"]) != shared:
        lines.append(_verdict("If both may name only the classes that both know, it", choices))
    for when, point in zip(("Before", "After"), record["operating_points"], strict=True):
        if point:
            cost = threshold_text.of_cost(point["cost"])
            lines.append(f"{when}, at its operating point for {point['target']}: {cost}.")
    return [
        *lines,
        "Before: {}. After: {}.".format(*shown_paths(record["runs"])),
        f"{everything['images']:,} images of {shown(record['data'])} could be scored fairly; "
        f"{record['left_out']:,} others were left out.",
    ]


def gap_verdict(subject: str, headline: Record) -> str:
    before, after = headline["before"], headline["after"]
    if before["value"] is None or after["value"] is None:
        return f"{subject} is not known. {' '.join(after['cautions'])}"
    measure = after["measure"]
    first, second = (
        f"{show(measure, h['value'])} ({show_ends(measure, h['interval'])})"
        for h in (before, after)
    )
    outcome = "That could be chance"
    if headline["p_value"] < 0.05:
        better = MEASURES[measure].sign * (after["value"] - before["value"]) > 0
        outcome = f"The second run is {'better' if better else 'worse'}"
    test = "a permutation test" if measure == "balanced_accuracy" else "a paired bootstrap"
    weight = f"{test}, p = {headline['p_value']:.2g}"
    return f"{subject} goes from {first} to {second}. {outcome} ({weight})."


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
        recalls = [rates.show(rate) if known else "unknown" for rate, known in both]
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
        lines.append(
            f"{figures.shorten(name):<28}{''.join(map(str.rjust, cells, _WIDTHS))}".rstrip()
        )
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
            tiles = {i: [line.format(**rows[i]) for line in captions] for i in chosen[:_TILES]}
            count = f"{_TILES} of " * (len(chosen) > _TILES) + f"{len(chosen):,}"
            parts.append(html.tag("h2", f"Changed and {kind}: {count}"))
            parts.append(gallery(comparison.source, tiles))
    parts.append(html.tag("p", html.link(TABLE, TABLE), " lists every image whose label changed."))
    title = " and ".join(run.folder.path.name for run in comparison.runs)
    html.write_page(output / PAGE, f"{title} on the same images", *parts)
    source = comparison.source
    paths = shown_paths([source.name(index) for index in range(len(source))])
    table = (row | {"path": paths[index]} for index, row in rows.items())
    text.write_csv(output / TABLE, _COLUMNS, table)
    return output / PAGE
