"""The score page's part on trading precision for recall."""

from collections.abc import Iterator, Sequence

import numpy as np

from pib_jax.evaluation import operating_point, threshold_text
from pib_jax.evaluation.operating_point import Positives
from pib_jax.pages import figures, html
from pib_jax.store.thresholds import OperatingPoint, Rate, Trade
from pib_jax.targets.classification import ClassScores, probabilities

_PANELS, _ACROSS = 12, 4
_HOW_TO_MOVE = "To see what each recall costs, and to set one, run: pib threshold RUN --of=CLASS"


def trade_off(
    scores: ClassScores, classes: Sequence[str], point: OperatingPoint | None
) -> list[str]:
    if not (targets := _targets(scores, classes, point)):
        return [html.tag("p", "These images are all of one class, so there is no curve.")]
    rules = {"The likeliest class": scores.predicted}  # Each one's labels.
    if point:
        rules["Operating point"] = operating_point.labels_at(scores, point, classes)
    across, down = min(len(targets), _ACROSS), -(-len(targets) // _ACROSS)
    with figures.new_figure(2.2 * across + 0.3, 2.1 * down + 0.3) as figure:
        for number, target in enumerate(targets):
            axes = figure.add_subplot(down, across, number + 1, xlim=(0, 1.03), ylim=(0, 1.03))
            recall, precision, area = curve(scores, target)
            axes.step(recall, precision, where="post", color=figures.COLOURS[0])
            axes.axhline(target.among(scores.labels).mean(), c=figures.GREY, ls=":", linewidth=1)
            for labels, marker, colour in zip(rules.values(), "oD", (6, 1), strict=False):
                cost = operating_point.cost(scores, target, labels)
                if cost["recall"] and cost["precision"]:
                    place = cost["recall"]["percent"] / 100, cost["precision"]["percent"] / 100
                    axes.plot(*place, marker, color=figures.COLOURS[colour], markersize=5)
            title = figures.wrap("not " * target.all_but + classes[target.label], 24)
            axes.set_title(f"{title}\nAP {area:.2f}", size=9)
        figure.supxlabel("Recall", size=9)
        figure.supylabel("Precision", size=9)
        image = figures.render(figure)
    caption = (
        "Each curve moves a threshold on one probability; AP is the area under it. The black dot "
        f"names the likeliest class{', the diamond is the operating point' * bool(point)}, and "
        "the dotted line is guessing."
    )
    if len(targets) == _PANELS <= len(classes):
        caption += " These are the classes with the least AP."
    picture = html.figure(image, "Precision-recall curves", caption)
    if point is None:
        return [picture, html.tag("p", _HOW_TO_MOVE)]
    target = Positives.of(point, classes)
    costs = {name: operating_point.cost(scores, target, labels) for name, labels in rules.items()}
    rows = ([name, *threshold_text.cells(cost)] for name, cost in costs.items())
    lead = f"{threshold_text.of_point(point)} The rest of this page goes by the likeliest class."
    table = html.table(["With 95% intervals", *threshold_text.COLUMNS], rows)
    return [picture, html.tag("p", lead), table]


def curve(scores: ClassScores, target: Positives) -> tuple[np.ndarray, np.ndarray, float]:
    """Recall, precision, and the average precision."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, _ = precision_recall_curve(
        target.among(scores.labels), target.evidence(scores)
    )
    return recall, precision, -float(np.diff(recall) @ precision[:-1])


def _targets(
    scores: ClassScores, classes: Sequence[str], point: OperatingPoint | None
) -> list[Positives]:
    """The operating point's; or all but a class that is far the commonest; and the weakest."""
    from sklearn.metrics import average_precision_score

    present, first = np.unique(scores.labels).tolist(), []
    if len(present) < 2:
        return []
    if point and Positives.of(point, classes).label in present:
        first = [Positives.of(point, classes)]
    elif len(present) > 2 and scores.commonest_share >= 40:
        first = [Positives(int(np.bincount(scores.labels).argmax()), True)]
    chances = probabilities(scores.logits, scores.temperature)
    present.sort(key=lambda c: average_precision_score(scores.labels == c, chances[:, c]))
    return list(dict.fromkeys([*first, *(Positives(label, False) for label in present)]))[:_PANELS]


def promises(trades: Sequence[Trade]) -> Iterator[str]:
    """What `pib threshold` found on the images that choose, as a figure and tables."""
    if not trades:
        return
    with figures.new_figure(4.6, 3.4) as figure:
        axes = figure.add_subplot(xlabel="False alarms, %", ylabel="Recall, %")
        for trade, colour in zip(trades, figures.COLOURS, strict=False):
            costs = (one["cost"] for one in trade["promises"] if one["cost"])
            pairs = ((cost["false_alarms"], cost["recall"]) for cost in costs)
            known = [
                [_ends(alarms), _ends(recall)] for alarms, recall in pairs if alarms and recall
            ]
            x, y = np.reshape(known, (-1, 2, 3)).transpose(1, 2, 0)
            name = "Groups" if trade["by_group"] else "Images"
            bars = abs(y[1:] - y[0]), abs(x[1:] - x[0])
            axes.errorbar(x[0], y[0], *bars, "o-", color=colour, elinewidth=0.6, label=name)
        axes.plot([0, 100], [0, 100], ":", color=figures.GREY, label="Guessing")
        axes.legend(loc="lower right")
        image = figures.render(figure)
    yield html.tag("h2", "Recall against false alarms")
    yield html.figure(image, "Recall against false alarms", "Each dot is a row of a table below.")
    for title, header, rows in map(threshold_text.of_trade, trades):
        yield html.tag("p", title)
        yield html.table(header, rows)


def _ends(rate: Rate) -> list[float]:
    return [rate["percent"], *rate["interval"]]
