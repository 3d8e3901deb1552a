"""A run's stored temperature, features and thresholds, checked against its weights. No JAX."""

import dataclasses
import shlex

import numpy as np

from pib_jax.errors import UserError
from pib_jax.evaluation import limits
from pib_jax.store.result import Result
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.thresholds import LEAST_GROUPS, MAKE_ANEW, SET_AGAIN, FeatureBank, Thresholds

_TEMPERATURES = (0.01, 100)


def temperature(folder: RunFolder, result: Result) -> float:
    if not _TEMPERATURES[0] <= (value := result["temperature"]) <= _TEMPERATURES[1]:
        raise UserError(
            f"{folder.path / 'result.json'} is damaged: its temperature is {value}. Copy it again; "
            "or delete it, and repeat the run's command."
        )
    return value


def stored(folder: RunFolder, weights: str | None) -> tuple[FeatureBank | None, Thresholds]:
    """`weights` is the digest of the model's, if it is known."""
    bank, thresholds = folder.bank(), folder.thresholds()
    if are_for_others(thresholds, weights):
        path = folder.path / "thresholds.json"
        raise UserError(f"{path} was made for another run's weights. {SET_AGAIN}")
    limit = thresholds["foreign"]
    if bank is None:
        return None, thresholds
    lacks_summary = limit and limit["distance"] is not None and not bank.summary
    if _is_for_other(bank.weights, weights) or lacks_summary or _has_strangers(bank, folder):
        raise UserError(f"{folder.path / 'features.npz'} is another run's. {MAKE_ANEW}")
    bank = dataclasses.replace(bank, weights=bank.weights or weights)
    if limit and limit["distance"] is None:
        bank, thresholds["foreign"] = limits.fitted_again(bank, limit)
    return bank, thresholds


def require_present(folder: RunFolder) -> None:
    """Without either file, the run would label some images otherwise."""
    if folder.lost_thresholds:
        raise UserError(
            f"{folder.path / 'thresholds.json'} is missing, with any operating point in it. Copy "
            "the whole run folder, or set them again with `pib threshold RUN --foreign=0.05`."
        )
    both = (stored := folder.thresholds())["foreign"] and stored["operating_point"]
    if both and not (path := folder.path / "features.npz").is_file():
        raise UserError(
            f"{path} is missing, and the operating point needs it. Copy the whole run folder, or "
            "make it anew with `pib threshold RUN --foreign=0.05`."
        )


def are_for_others(thresholds: Thresholds, weights: str | None) -> bool:
    both = thresholds["foreign"], thresholds["operating_point"]
    return any(_is_for_other(one["weights"], weights) for one in both if one)


def _is_for_other(digest: str | None, weights: str | None) -> bool:
    return bool(digest and weights and digest != weights)


def _has_strangers(bank: FeatureBank, folder: RunFolder) -> bool:
    """Features that do not name their weights must at least be of the run's own images."""
    if bank.weights or not len(seen := folder.images.seen()):
        return False
    return not np.isin(bank.contents, seen).all()


def lacks(folder: RunFolder, result: Result, bank: FeatureBank | None, tuned: bool) -> str:
    """A sentence for a run that cannot mark foreign images."""
    text = "This run gives no `foreign` mark" + " and no nearest training images" * (not bank)
    if "folds" in result:
        if result["data"]["images"]["train"] < 2 * LEAST_GROUPS:
            return f"{text}, because it had too few images."
    elif "refit_of" in result:
        if tuned:
            return f"{text}, because it is a refit, which has trained on every image."
    elif result["val_score"] is None:
        return f"{text}, because it had no validation images."
    elif result["data"]["images"]["val"] < LEAST_GROUPS:
        return f"{text}, because it had under {LEAST_GROUPS} validation images."
    remedy = shlex.join(["pib", "threshold", str(folder.path), "--foreign=0.05"])
    return f"{text}. To add that, without training: {remedy}"
