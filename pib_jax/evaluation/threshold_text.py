"""A run's thresholds and their costs, in words. Imports no JAX."""

import math

from pib_jax.store.thresholds import Cost, ForeignLimit, OperatingPoint, Thresholds
from pib_jax.targets import rates

COLUMNS = ("Recall", "False alarms", "Precision", "Accuracy")


def of_limit(limit: ForeignLimit) -> str:
    text = f"The limit should mark about {limit['expected_share']:.1%} of this task's own images"
    if marked := limit["marked"]:
        text += f", and marks {rates.show(marked)} of the test images"
    if not limit["promised"]:
        count, share = limit["val_images"], 100 * limit["share"]
        text += f". {count:,} validation image(s) are too few to keep that under {share:g}%"
    return text + "."


def target_of(point: OperatingPoint) -> str:
    return "anything but " * point["all_but"] + repr(point["name"])


def of_point(point: OperatingPoint) -> str:
    chance, rest = (1 / (1 + math.exp(sign * point["log_odds"])) for sign in (-1, 1))
    shown = f"1 - {rest:.2g}" if rest < 0.001 else f"{chance:.3g}"
    return (
        f"To catch {100 * point['recall']:g}% of {target_of(point)}, an image gets the label "
        f"{point['name']!r} exactly when its probability is at least {shown}. That was chosen on "
        f"{point['val_images']:,} such validation images, with {100 * point['confidence']:g}% "
        "confidence."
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
