"""A run's thresholds and their costs, in words. Imports no JAX."""

import math

from pib_jax.store.headline import SPLIT_NAMES
from pib_jax.store.thresholds import (
    CONFIDENCE,
    Cost,
    ForeignLimit,
    OperatingPoint,
    Thresholds,
    Trade,
)
from pib_jax.targets import rates

COLUMNS = ("Recall", "False alarms", "Precision", "Accuracy")


def of_limit(limit: ForeignLimit) -> str:
    text = (
        f"With {CONFIDENCE:.0%} confidence, the limit marks at most {100 * limit['at_most']:g}% "
        "of this task's own images"
    )
    if limit["at_most"] > limit["share"]:
        text += f", which is the least that {limit['val_images']:,} independent images can promise"
    if marked := limit["marked"]:
        text += f". It marks {rates.show(marked)} of the test images"
    return text + "."


def target_of(point: OperatingPoint | Trade) -> str:
    return "anything but " * point["all_but"] + repr(point["name"])


def unit(split: str, by_group: bool) -> str:
    return f"{SPLIT_NAMES[split]} {'groups' if by_group else 'images'}"


def _probability(log_odds: float) -> str:
    """With three digits of itself, or of its distance from 1."""
    chance, rest = (1 / (1 + math.exp(sign * log_odds)) for sign in (-1, 1))
    return (
        f"{chance:.3g}" if rest > 0.1 else f"{chance:.{min(2 - math.floor(math.log10(rest)), 15)}f}"
    )


def of_point(point: OperatingPoint) -> str:
    grouped, target = "group" in point, target_of(point)
    rule = (
        f"{'a group' if grouped else 'an image'} gets the label {point['name']!r} when its "
        f"{'mean ' * grouped}probability is at least {_probability(point['log_odds'])}"
    )
    recall, sure = f"{100 * point['recall']:g}%", f"with {100 * point['confidence']:g}% confidence"
    images = f"{point['val_images']:,} such {unit(point.get('chosen_on', 'val'), grouped)}"
    text = f"To catch {recall} of {target}, {rule}. That was chosen on {images}, {sure}."
    if point.keys() & {"by_hand", "miss_cost"}:
        how = "By hand"
        if "miss_cost" in point:
            how = f"Since a miss costs as much as {point['miss_cost']:g} false alarm(s)"
        text = f"{how}, {rule}. By {images}, that catches at least {recall} of {target}, {sure}."
    marked = "A group with a foreign or blank image" if grouped else "A foreign or blank image"
    return f"{text} {marked} {'never' if point['all_but'] else 'always'} gets that label."


def of_trade(trade: Trade) -> tuple[str, list[str], list[list[str]]]:
    """A table's title, header and rows. Its probability is of what is to be caught."""
    title = (
        f"Each recall of {target_of(trade)} that can be promised with "
        f"{100 * trade['confidence']:g}% confidence, and what it does to the "
        f"{unit(trade['chosen_on'], trade['by_group'])} (with 95% intervals):"
    )
    rows = []
    for one in trade["promises"]:
        row = [f"needs {one['lacks']:,} more examples", "", ""]
        if one["cost"] and one["log_odds"] is not None:
            at = _probability(one["log_odds"] * (-1 if trade["all_but"] else 1))
            row = [at, *cells(one["cost"])[:2]]
        rows.append([f"{one['recall']:.0%}", *row])
    return title, ["Promise", "Caught from probability", *COLUMNS[:2]], rows


def cells(cost: Cost) -> list[str]:
    ordered = cost["recall"], cost["false_alarms"], cost["precision"], cost["accuracy"]
    return [rates.show(rate) for rate in ordered]


def of_cost(cost: Cost) -> str:
    pairs = zip(COLUMNS, cells(cost), strict=True)
    return ", ".join(f"{name.lower()} {cell}" for name, cell in pairs if cell)


def in_full(thresholds: Thresholds) -> str:
    limit, point = thresholds["foreign"], thresholds["operating_point"]
    parts = [f"Foreign images: {of_limit(limit) if limit else 'there is no limit.'}"]
    for title, header, rows in map(of_trade, thresholds.get("trades", ())):
        lines = ("{:<9}{:<26}{:<24}{}".format(*row).rstrip() for row in (header, *rows))
        parts.append("\n".join([title, *lines]))
    if not point:
        parts.append("There is no operating point, so the likeliest class is the label.")
    parts += (_with_cost(one) for one in (point, thresholds.get("group_point")) if one)
    return "\n\n".join(parts)


def _with_cost(point: OperatingPoint) -> str:
    where = unit(point["split"], "group" in point)
    where += ", which also chose it" * (point["split"] == point.get("chosen_on", "val"))
    lines = [of_point(point), f"On the {where}, with 95% intervals:"]
    rows = zip(COLUMNS, cells(point["cost"]), cells(point["plain"]), strict=True)
    for name, here, plain in (("", "Operating point", "Likeliest class"), *rows):
        lines.append(f"{name:<14}{here:<26}{plain}")
    if (recall := point["cost"]["recall"]) and recall["interval"][1] < 100 * point["recall"]:
        lines.append("The recall falls short here. These images may differ from those that set it.")
    return "\n".join(lines)
