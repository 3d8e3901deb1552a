"""`pib_jax.Classifier` and `Regressor`: `fit` and the model, as scikit-learn estimators.

`X` holds a path or an image for each sample, or is a uint8 array of images. A parameter left at
None is chosen as `fit` chooses it, and `settings` holds any other config keys. The estimators set
validation images aside for calibration, and no test images.

`fit(X, y, groups)` keeps each group on one side of that split. In cross-validation, pass
`params={"groups": groups}`. `model_` is the trained `Model`. A pickle holds the run's files, but
not the backbone; it can run code, so load only your own.
"""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from pib_jax import api
from pib_jax.config.build import flatten, full_name
from pib_jax.data.given import given_path, items
from pib_jax.data.readers.arrays import label_name, require_order
from pib_jax.errors import UserError
from pib_jax.targets import Classification, MultiLabel, Regression

# Cross-validation does the testing, so the images that a test split would take can train.
_WITHOUT_TEST: dict[str, Any] = {
    "data.test_fraction": 0.0,
    "train.probe": False,
    "train.report": False,
}


class _TemporaryFolder:
    """A temporary folder that a forked child leaves to its parent when it exits."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix="pib_jax-")
        weakref.finalize(self, self._remove, self.name, os.getpid())

    @staticmethod
    def _remove(name: str, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(name, ignore_errors=True)


class _Estimator(BaseEstimator):
    """What `Classifier` and `Regressor` share. The run lies in a temporary folder."""

    __metadata_request__fit: ClassVar = {"groups": True}  # Routing passes them on unasked.

    def __init__(
        self,
        *,
        method: str | None = None,
        backbone: str | None = None,
        image_size: int | None = None,
        epochs: int | None = None,
        minutes: float | None = None,
        learning_rate: float | None = None,
        seed: int | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.method, self.backbone, self.image_size = method, backbone, image_size
        self.epochs, self.minutes, self.learning_rate = epochs, minutes, learning_rate
        self.seed, self.settings = seed, settings

    def _fit(self, X: Any, y: Any, groups: Any, target: str) -> Self:
        named = {name: value for name, value in self.get_params().items() if name != "settings"}
        given = {
            full_name(k): v for k, v in (flatten(self.settings or {}) | flatten(named)).items()
        }
        folder = _TemporaryFolder()
        given = {"data.target": target} | given
        model = api.fit(_samples(X), y, groups=groups, workdir=folder.name, **_WITHOUT_TEST | given)
        self._folder, self._model = folder, model
        model._keep_alive = folder
        return self

    @property
    def model_(self) -> api.Model:
        """The trained `pib_jax.Model`, for exports, explanations and marks of foreign images."""
        if not hasattr(self, "_folder"):
            raise AttributeError("model_")
        if not hasattr(self, "_model"):
            self._model = api.load(self._folder.name)
            self._model._keep_alive = self._folder
        return self._model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_folder")

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in super().__getstate__().items() if k not in ("_model", "_folder")}
        if hasattr(self, "_folder"):
            root = Path(self._folder.name)
            files = (path for path in root.rglob("*") if path.is_file())
            state["_files"] = {p.relative_to(root).as_posix(): p.read_bytes() for p in files}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_files"})
        if "_files" in state:
            self._folder = _TemporaryFolder()
            for name, content in state["_files"].items():
                (path := Path(self._folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)


class Classifier(ClassifierMixin, _Estimator):
    """`y` has a class for each sample; or for several labels, a row of 0 and 1.

    For ordered grades, give `settings={"target": "ordinal"}`.
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Samples that share one of the `groups` stay together, in training or in validation."""
        require_order("images", X)
        require_order("labels", y)
        if np.ndim(y) == 2 and np.shape(y)[1] > 1:
            self._fit(X, y, groups, MultiLabel.name)
            self.classes_, self.multilabel_ = np.arange(np.shape(y)[1]), True
        else:
            check_classification_targets(y := column_or_1d(y, warn=True))
            self._fit(X, y, groups, Classification.name)
            self.classes_, self.multilabel_ = np.unique(y), False
        return self

    def predict(self, X: Any) -> np.ndarray:
        names, said = self._names(), self.model_.predict(_samples(X))
        if getattr(self, "multilabel_", False):
            return np.array([[name in one for name in names] for one in said], int)
        return self.classes_[[names.index(name) for name in said]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated, in the order of `classes_`."""
        names = self._names()
        order = [*map(self.model_.classes.index, names)]
        return self.model_.predict_proba(_samples(X))[:, order]

    def _names(self) -> list[str]:
        check_is_fitted(self)
        if getattr(self, "multilabel_", False):
            return [*self.model_.classes]
        return [label_name(0, label) for label in self.classes_.tolist()]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class Regressor(RegressorMixin, _Estimator):
    """`y` has a number for each sample."""

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Samples that share one of the `groups` stay together, in training or in validation."""
        require_order("images", X)
        require_order("labels", y)
        return self._fit(X, column_or_1d(y, warn=True), groups, Regression.name)

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.array(self.model_.predict(_samples(X)), float)

    def predict_interval(self, X: Any) -> np.ndarray:
        """`[samples, 2]`: the ends of each 90% interval, or NaN if too few were held out."""
        check_is_fitted(self)
        found: Any = self.model_.classify(_samples(X))
        return np.array([one.interval or (np.nan, np.nan) for one in found]).reshape(-1, 2)


def _samples(X: Any) -> list[Any]:
    """One image for each row, so that nothing is taken for one image or expands into many."""
    if isinstance(X, str | bytes | bytearray | os.PathLike):
        raise UserError("X is a list of images or of their paths. For a folder, use pib_jax.fit.")
    if hasattr(X, "shape"):
        X = np.asarray(X)
        if X.dtype.kind in "OUS":
            X = column_or_1d(X)
        elif X.ndim < 3:
            raise UserError(
                f"X has the shape {X.shape}. Give uint8 [images, height, width] or "
                "[images, height, width, channels]."
            )
    for one in (samples := items(X)):
        if isinstance(one, str | os.PathLike) and given_path(one).is_dir():
            raise UserError(f"{one} is a folder. Each sample is one image.")
    return samples
