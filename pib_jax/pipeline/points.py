"""Fits an operating point to held-out images: one for single images, and its twin for groups."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from pib_jax.data.reading import NONE
from pib_jax.errors import UserError
from pib_jax.evaluation import by_group, operating_point, threshold_text
from pib_jax.evaluation.operating_point import Positives
from pib_jax.pipeline.held_out import HeldOut
from pib_jax.pipeline.threshold_request import ThresholdRequest
from pib_jax.store.thresholds import OperatingPoint, Trade
from pib_jax.targets.classification import ClassScores

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fit:
    request: ThresholdRequest
    classes: tuple[str, ...]
    images: HeldOut
    group: str = ""  # Empty for single images.

    @property
    def target(self) -> Positives:
        return self.request.target(self.classes)

    @property
    def unit(self) -> str:
        return threshold_text.unit(self.images.name, bool(self.group))

    def check_enough(self) -> int:
        """Before any long work. Returns how many may be missed under a promised recall."""
        known, request = self._view(self.images.unscored()), self.request
        if request.miss_cost and len({*self.target.among(known.labels).tolist()}) < 2:
            raise UserError(f"Costs need {self.unit} of both kinds: to catch, and to let pass.")
        if not request.recall:
            return 0
        asked = self.target, request.recall, request.confidence, self.classes, self.unit
        return operating_point.check_enough(known.labels, known.groups, *asked)

    def trade(self, scores: ClassScores) -> Trade:
        target, confidence = self.target, self.request.confidence
        return Trade(
            name=self.classes[target.label],
            all_but=target.all_but,
            confidence=confidence,
            chosen_on=self.images.name,
            by_group=bool(self.group),
            promises=operating_point.promises(self._view(scores), target, confidence, self.classes),
        )

    def point(self, scores: ClassScores, weights: str) -> OperatingPoint:
        seen, target, request = self._view(scores), self.target, self.request
        plain = operating_point.cost(seen, target, seen.predicted)
        point = OperatingPoint(
            name=self.classes[target.label],
            all_but=target.all_but,
            recall=request.recall or 0,
            confidence=request.confidence,
            log_odds=0,
            val_images=int(target.among(seen.labels).sum()),
            split=self.images.name,
            cost=plain,
            plain=plain,
            weights=weights,
        )
        if request.at:
            point["by_hand"] = True
            point["log_odds"] = target.log_odds(math.log(request.at / (1 - request.at)))
        elif request.miss_cost:
            point["miss_cost"] = request.miss_cost / (request.alarm_cost or 1)
            point["log_odds"] = operating_point.cheapest(seen, target, point["miss_cost"])
        else:
            point["log_odds"] = operating_point.choose(seen, target, self.check_enough())
        labels = operating_point.labels_at(seen, point, self.classes)
        point["cost"] = operating_point.cost(seen, target, labels)
        if not request.recall:
            point["recall"] = operating_point.sure_recall(seen, target, labels, request.confidence)
        if self.images.name != "val":
            point["chosen_on"] = self.images.name
        if self.group:
            # An export carries the point, so it names no file.
            point["group"] = by_group.OWN if self.group.lower().endswith(".csv") else self.group
        return point

    def _view(self, scores: ClassScores) -> ClassScores:
        return self.images.view(scores, self.target, self.group)


def fits_for(
    request: ThresholdRequest, classes: tuple[str, ...], images: HeldOut, declared: str
) -> list[Fit]:
    """For single images; and for the groups that the request names, or the run has `declared`."""
    (single := Fit(request, classes, images)).check_enough()
    if (group := request.group or declared) in ("", NONE):
        return [single]
    twin = dataclasses.replace(single, group=group)
    try:
        twin.check_enough()
    except UserError as error:
        if request.group:
            raise
        logger.warning("There is no threshold for groups. %s", error)
        return [single]
    return [single, twin]


def note_cost(
    point: OperatingPoint, images: HeldOut, scores: ClassScores, classes: Sequence[str]
) -> None:
    """Writes into the point what it does to these images."""
    target = Positives.of(point, classes)
    seen = images.view(scores, target, point.get("group", ""))
    point["split"], point["cost"] = images.name, operating_point.cost_at(seen, point, classes)
    point["plain"] = operating_point.cost(seen, target, seen.predicted)
