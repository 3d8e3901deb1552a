"""What `pib threshold` is asked to do. Imports no JAX."""

import dataclasses

from pib_jax.config.values import Key
from pib_jax.data.readers.text import class_number
from pib_jax.errors import UserError
from pib_jax.evaluation.operating_point import USUAL_CONFIDENCE, Positives

_SHARE, _COST = Key(0.0, "", least=0.001, below=1), Key(0.0, "", least=1e-6, most=1e12)
_LIMITS = {
    **dict.fromkeys(("recall", "confidence", "foreign"), _SHARE),
    **dict.fromkeys(("miss_cost", "alarm_cost"), _COST),
    "at": Key(0.0, "", least=1e-30, below=1),
}


@dataclasses.dataclass(frozen=True)
class ThresholdRequest:
    """The fields are the command's flags."""

    recall: float | None = None
    of: str | int | None = None
    all_but: str | int | None = None
    confidence: float = USUAL_CONFIDENCE
    foreign: float | None = None
    clear: bool = False
    force: bool = False
    at: float | None = None
    miss_cost: float | None = None
    alarm_cost: float | None = None
    calibration: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        for name, key in _LIMITS.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, key.check(name, getattr(self, name)))
        if sum(map(bool, (self.recall, self.at, self.miss_cost))) > 1:
            raise UserError("Choose the threshold in one way: by `recall`, `at` or `miss_cost`.")
        if self.alarm_cost and not self.miss_cost:
            raise UserError("Give `alarm_cost` together with `miss_cost`.")
        classes = (self.of is not None) + (self.all_but is not None)
        if classes > 1 or (not classes and (self.sets_point or self.calibration or self.group)):
            raise UserError("Say what to catch by one class, as either `of` or `all_but`.")
        if self.clear and self.sets_point:
            raise UserError("Ask for a threshold or clear the operating point, not both.")

    @property
    def names_class(self) -> bool:
        return self.of is not None or self.all_but is not None

    @property
    def sets_point(self) -> bool:
        """Or else a class only asks what the recalls would cost."""
        return bool(self.recall or self.at or self.miss_cost)

    @property
    def asks_anything(self) -> bool:
        return bool(self.names_class or self.foreign or self.clear)

    def target(self, classes: tuple[str, ...]) -> Positives:
        name = self.all_but if self.of is None else self.of
        return Positives(class_number(str(name), classes), self.of is None)
