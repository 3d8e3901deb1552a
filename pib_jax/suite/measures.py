"""What the numbers in a suite's tables are: their measure, their images and their classes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pib_jax.store.headline import MEASURES, Headline, decimals, measure_name

ByTask = Mapping[str, Sequence[Headline]]

COLUMNS = ("score", "measure", "score_low", "score_high", "scored_images", "scored_classes")


def name_of(headlines: Iterable[Headline]) -> str:
    """For a title or an axis."""
    measures = {headline["measure"] for headline in headlines} or {"accuracy"}
    return measure_name(*measures) if len(measures) == 1 else "score"


def describe(tasks: ByTask) -> str:
    """For a caption. It is empty if every number is plain accuracy, on all images and classes."""
    notes = [note for task, headlines in tasks.items() for note in _about(task, headlines)]
    if name_of(headline for headlines in tasks.values() for headline in headlines) == "score":
        alike: dict[str, list[str]] = {}
        for task, headlines in tasks.items():
            alike.setdefault(name_of(headlines), []).extend([task] * bool(headlines))
        alike["accuracy in some runs and balanced accuracy in others"] = alike.pop("score", [])
        which = "; ".join(f"{name} on {', '.join(on)}" for name, on in alike.items() if on)
        averaged = Unit.of(one for headlines in tasks.values() for one in headlines).can_average
        mean = " A mean over both averages different measures." * averaged
        notes.insert(0, f"The score is {which}.{mean}")
    if any(Unit.of(headlines).sign < 0 for headlines in tasks.values()):
        notes.append("For an error, lower is better.")
    return " ".join(notes)


def _about(task: str, headlines: Sequence[Headline]) -> Iterator[str]:
    if left_out := max((headline["left_out"] for headline in headlines), default=0):
        yield f"On {task}, up to {left_out:,} images that are not new to the model do not count."
    covered = [(len(one["classes"]), one["model_classes"]) for one in headlines if one["classes"]]
    if covered and (least := min(covered))[0] < least[1]:
        yield f"On {task}, a score covers as few as {least[0]:,} of the {least[1]:,} classes."


def cells(headline: Headline) -> dict[str, object]:
    """Of results.csv."""
    ends, classes = headline["interval"] or (None, None), headline["classes"]
    counts = headline["images"], None if classes is None else len(classes)
    return dict(zip(COLUMNS, (headline["value"], headline["measure"], *ends, *counts), strict=True))


class Unit(NamedTuple):
    """How some runs' scores are written."""

    measure: str  # Empty if they have different units.
    suffix: str  # After the name, in a title.
    gaps: str  # After "Difference".

    @classmethod
    def of(cls, headlines: Iterable[Headline]) -> "Unit":
        measures = {one["measure"] for one in headlines} or {"accuracy"}
        if all(MEASURES[measure].percent for measure in measures):
            return cls("accuracy", ", %", ", in points")
        return cls(measures.pop() if len(measures) == 1 else "", "", "")

    @property
    def can_average(self) -> bool:
        """Over tasks. Each task's errors have a unit of their own."""
        return bool(self.measure) and self.sign > 0

    @property
    def sign(self) -> int:
        return MEASURES[self.measure or "accuracy"].sign

    def decimals(self, scores: Iterable[float], usual: int) -> int:
        return decimals(self.measure or "accuracy", max(map(abs, scores), default=0), usual)
