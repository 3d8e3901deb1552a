"""A patch head that is solved for on fixed patches, from labels of whole images."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.data.pool import one_thread_each
from pib_jax.models.classifier import pool_scores
from pib_jax.structs import Tree
from pib_jax.targets import Target

_STEPS = 50  # Of L-BFGS.
_PENALTY, _AT_IMAGES = 0.1, 200  # It falls with the root of their number.
_SAMPLE, _CHUNK = 256, 64  # Images.


def fit_heads(
    target: Target[Any], patches: np.ndarray, truths: np.ndarray, among: np.ndarray, balanced: bool
) -> list[Tree]:
    """A head for each row of the mask `among`. `patches` is [images, rows, columns, width].

    All are fitted at once, since reading the patches takes longer than multiplying them.
    """
    from scipy import optimize

    some = patches[:: -(-len(patches) // _SAMPLE)].reshape(-1, patches.shape[-1])
    mean, spread = some.mean(axis=0, dtype=np.float32), some.std(axis=0, dtype=np.float32)
    spread = np.maximum(spread, 0.1 * spread.mean() + 1e-6)
    weights = np.zeros(among.shape, np.float32)
    for row, chosen in zip(weights, among, strict=True):
        row[chosen] = target.weights(truths[chosen], balanced) / chosen.sum()
    penalties = np.float32(_PENALTY * np.sqrt(_AT_IMAGES / among.sum(axis=1)))
    given = jax.device_put((target.encoded(truths), weights, penalties, mean, spread))
    placed, shape = jnp.asarray(patches).astype(jnp.float32), (len(mean) + 1, len(among), -1)

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _loss(np.float32(flat).reshape(shape), type(target), placed, *given)
        return float(loss), np.float64(gradient).ravel()

    start, options = np.zeros(shape[0] * shape[1] * target.outputs), {"maxiter": _STEPS}
    with one_thread_each():
        found = optimize.minimize(loss_and_gradient, start, (), "L-BFGS-B", True, options=options)
    kernels, biases = _unscaled(np.float32(found.x).reshape(shape), mean, spread)
    return [{"kernel": kernels[:, n], "bias": bias} for n, bias in enumerate(biases)]


def _unscaled(solved: Any, mean: Any, spread: Any) -> tuple[Any, Any]:
    """The kernels and biases. `solved` has those for standardised channels, the biases last."""
    kernels = solved[:-1] / spread[:, None, None]
    return kernels, solved[-1] - (mean[:, None, None] * kernels).sum(axis=0)


@functools.partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def _loss(solved: Any, kind: type[Target[Any]], patches: Any, *given: Any) -> Any:
    truths, weights, penalties, mean, spread = given
    kernels, biases = _unscaled(solved, mean, spread)
    scores = jnp.matmul(patches, kernels.reshape(len(mean), -1), precision="highest")
    logits = pool_scores(scores).reshape(len(patches), *biases.shape) + biases
    one = jax.vmap(lambda logits, truth: kind.loss(logits[None], truth[None], 0.0))
    losses = jax.vmap(one, in_axes=(1, None))(logits, truths)
    return (weights * losses).sum() + (penalties[:, None] * solved[:-1] ** 2).sum() / 2


def pooled_logits(head: Tree, patches: np.ndarray) -> np.ndarray:
    """What `Classifier` gives, in NumPy."""
    from scipy import special

    parts = np.array_split(patches, -(-len(patches) // _CHUNK))
    rows = (np.float32(part).reshape(-1, patches.shape[-1]) @ head["kernel"] for part in parts)
    scores = np.concatenate([*rows]).reshape(len(patches), -1, len(head["bias"]))
    pooled = special.logsumexp(scores, axis=1, b=1 / scores.shape[1])
    return (pooled + head["bias"]).astype(np.float32)
