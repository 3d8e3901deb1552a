"""A run's thresholds and their costs, in words. Imports no JAX."""

import math

from pib_jax.store.thresholds import CONFIDENCE, Cost, ForeignLimit, OperatingPoint, Thresholds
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


def target_of(point: OperatingPoint) -> str:
    return "anything but " * point["all_but"] + repr(point["name"])


def of_point(point: OperatingPoint) -> str:
    chance, rest = (1 / (1 + math.exp(sign * point["log_odds"])) for sign in (-1, 1))
    shown = f"1 - {rest:.2g}" if rest < 0.001 else f"{chance:.3g}"
    return (
        f"To catch {100 * point['recall']:g}% of {target_of(point)}, an image gets the label "
        f"{point['name']!r} when its probability is at least {shown}. That was chosen on "
        f"{point['val_images']:,} such validation images, with {100 * point['confidence']:g}% "
        f"confidence. A foreign or blank image {'never' if point['all_but'] else 'always'} gets "
        "that label."
    )


def cells(cost: Cost) -> list[str]:
    ordered = cost["recall"], cost["false_alarms"], cost["precision"], cost["accuracy"]
    return [rates.show(rate) for rate in ordered]


def of_cost(cost: Cost) -> str:
    pairs = zip(COLUMNS, cells(cost), strict=True)
    return ", ".join(f"{name.lower()} {cell}" for name, cell in pairs if cell)


def in_full(thresholds: Thresholds) -> str:
    limit, point = thresholds["foreign"], thresholds["operating_point"]
    lines = [f"Foreign images: {of_limit(limit) if limit else 'there is no limit.'}"]
    if not point:
        return f"{lines[0]}\nThere is no operating point, so the likeliest class is the label."
    where = "test images" if point["split"] == "test" else "validation images, which flatter it"
    lines += [of_point(point), "", f"On the {where}, with 95% intervals:"]
    rows = zip(COLUMNS, cells(point["cost"]), cells(point["plain"]), strict=True)
    for name, here, plain in (("", "Operating point", "Likeliest class"), *rows):
        lines.append(f"{name:<14}{here:<26}{plain}")
    if (recall := point["cost"]["recall"]) and recall["interval"][1] < 100 * point["recall"]:
        lines.append("The recall falls short here. These images may differ from those that set it.")
    return "\n".join(lines)
