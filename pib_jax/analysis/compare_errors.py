"""Two runs that give numbers or sets of labels, compared by each image's error."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from pib_jax.analysis.compare_page import PAGE, TABLE, Record, gap_verdict
from pib_jax.analysis.pairing import Pair
from pib_jax.errors import UserError
from pib_jax.evaluation.explanation import gallery
from pib_jax.evaluation.headline import headline_of
from pib_jax.evaluation.leaks import Leaks
from pib_jax.pages import html, text
from pib_jax.pages.names import shown, shown_paths
from pib_jax.store.headline import measure_name

_COLUMNS = ("path", "label", "before", "after", "change")
_TILES, _LISTED_IMAGES = 24, 10


@dataclasses.dataclass(frozen=True)
class ErrorComparison:
    pair: Pair
    names: tuple[str, ...]  # That both runs have.
    before: Any
    after: Any

    @classmethod
    def of(cls, pair: Pair) -> "ErrorComparison":
        first, second = (run.predictor.target for run in pair.runs)
        if not (names := second.shared_with(first)):
            raise UserError("These runs have no label in common.")
        both = zip(pair.scores, (first, second), strict=True)
        return cls(pair, names, *(scores.only(names, target.names) for scores, target in both))

    def changed(self) -> dict[int, Record]:
        """By image, those whose answer changed, from the most worsened to the most improved."""
        gains, rows = self.before.errors - self.after.errors, {}
        for row in np.argsort(gains, kind="stable").tolist():
            (label, before, _), (_, after, _) = (
                s.mistake(row, self.names) for s in (self.before, self.after)
            )
            if before != after:
                cells = self.pair.source.name(row), label, before, after
                rows[row] = dict(
                    zip(_COLUMNS, (*cells, "better" if gains[row] > 0 else "worse"), strict=True)
                )
        return rows

    def record(self) -> Record:
        both, clean = (self.before, self.after), Leaks({}, np.ones(len(self.after.labels), bool))
        before, after = (headline_of(s, self.names, "test", s.measure, clean) for s in both)
        better, worse, p_value = self.after.against(self.before)
        headline = {"before": before, "after": after, "p_value": p_value}
        return {
            "headline": headline | {"classes": [*self.names], "cautions": [*self.pair.cautions]},
            "runs": [str(run.folder.path) for run in self.pair.runs],
            "data": self.pair.dataset.name,
            "left_out": self.pair.left_out,
            "scores": [one.summary() | one.by_output(self.names) for one in both],
            **{"better": better, "worse": worse, "unit": self.after.unit},
            "changed": [*self.changed().values()],
        }

    def sentences(self, record: Record) -> list[str]:
        lines = [
            gap_verdict(f"The {measure_name(self.after.measure)}", record["headline"]),
            "The second run does better on {better:,} {unit}, and worse on {worse:,}.".format(
                **record
            ),
            *self.pair.cautions,
        ]
        if any(len(run.classes) > len(self.names) for run in self.pair.runs):
            lines.append(f"Only the {len(self.names):,} labels that both runs know count.")
        paths, target = shown_paths(record["runs"]), self.pair.runs[1].predictor.target
        for when, path, scores in zip(("Before", "After"), paths, record["scores"], strict=True):
            lines.append(f"{when}, {path}: {'. '.join(target.in_words(scores))}.")
        images = f"{len(self.after.labels):,} images of {shown(record['data'])}"
        return [
            *lines,
            f"{images} could be scored fairly; {record['left_out']:,} others were left out.",
        ]

    def as_text(self, record: Record) -> str:
        changed = record["changed"]
        lines = [
            *self.sentences(record),
            "",
            f"{len(changed):,} answer(s) changed{':' * bool(changed) or '.'}",
        ]
        row = "  {change}: {path}, {before} to {after}, labelled {label}"
        lines += [row.format(**one) for one in changed[:_LISTED_IMAGES]]
        return "\n".join(
            lines + ["  ... --output=DIR lists all."] * (len(changed) > _LISTED_IMAGES)
        )

    def write(self, record: Record, output: Path) -> Path:
        """Returns the page."""
        parts: list[str] = [html.tag("p", line) for line in self.sentences(record)]
        rows, source = self.changed(), self.pair.source
        captions = "Labelled {label}", "Before: {before}", "After: {after}"
        for kind, order in (("worse", [*rows]), ("better", [*rows][::-1])):
            if chosen := [row for row in order if rows[row]["change"] == kind][:_TILES]:
                parts.append(html.tag("h2", f"Changed most for the {kind}"))
                parts.append(
                    gallery(source, {i: [c.format(**rows[i]) for c in captions] for i in chosen})
                )
        parts.append(html.tag("p", html.link(TABLE, TABLE), " lists every answer that changed."))
        title = " and ".join(run.folder.path.name for run in self.pair.runs)
        html.write_page(output / PAGE, f"{title} on the same images", *parts)
        paths = shown_paths([source.name(index) for index in range(len(source))])
        text.write_csv(
            output / TABLE, _COLUMNS, (one | {"path": paths[i]} for i, one in rows.items())
        )
        return output / PAGE
