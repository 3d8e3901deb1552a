"""Which images make up the batch of a step. A resume needs the seed and the step, nothing more."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

_SHUFFLE, _BALANCE, _AUGMENT = range(3)

# The constants of SeedSequence's two hashes. The first has been used 24 times before a position.
_ABSORB = np.array([0x43B0D7E5 * 0x931E8875**n % 2**32 for n in range(24, 29)], np.uint32)
_EMIT = np.array([0x8B51F9DD * 0x58F38DED**n % 2**32 for n in range(9)], np.uint32)
_PCG_FACTOR = 0x2360ED051FC65DA44385DF649FCCF645


def image_seeds(seed: int, step: int, positions: Sequence[int]) -> list[ISeedSequence]:
    """For each position, the seed of `_rng(seed, _AUGMENT, step, position)`, which augments it."""
    return list(map(_Hashed, _seed_words(seed, [step], positions)[0]))


def first_draws(seed: int, steps: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """[steps, positions]: the first `integers(8)` of those generators, without making them."""
    high, low, stream_high, stream_low = _seed_words(seed, steps, positions).astype(object).T
    stream = (stream_high << 64 | stream_low) << 1 | 1
    state = ((stream + (high << 64 | low)) * _PCG_FACTOR + stream) * _PCG_FACTOR + stream
    folded, rotation = (state >> 64 ^ state) & 2**64 - 1, state >> 122 & 63
    return ((folded << 64 | folded) >> rotation + 29 & 7).astype(np.int32).T


def _seed_words(seed: int, steps: Sequence[int], positions: Sequence[int]) -> np.ndarray:
    """uint64 [steps, positions, 4].

    A SeedSequence per image would take most of the time that one process has for an image. So
    this does the last round of its hash, where the position enters, for all positions at once.
    """

    def fold(words: np.ndarray) -> np.ndarray:
        return words ^ (words >> 16)

    pool = np.array([[_sequence(seed, _AUGMENT, step).pool] for step in steps])
    hashed = fold((np.array(positions, np.uint32)[:, None] ^ _ABSORB[:-1]) * _ABSORB[1:])
    pools = fold(pool * np.uint32(0xCA01F9DD) - hashed * np.uint32(0x4973F715))
    words = fold((np.tile(pools, 2) ^ _EMIT[:-1]) * _EMIT[1:]).astype(np.uint64)
    return words[..., ::2] | words[..., 1::2] << 32


class _Hashed(ISeedSequence):
    """The four 64-bit words that PCG64 asks a SeedSequence for."""

    def __init__(self, words: np.ndarray) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint64) -> np.ndarray:
        return self._words


def _sequence(seed: int, *stream: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed % 2**64, spawn_key=stream)


def _rng(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(_sequence(seed, *stream))


class ShuffledSampler:
    """Each epoch is a new shuffle, cut into full batches. A set smaller than a batch repeats."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int) -> None:
        self.count, self.batch_size, self.seed = len(labels), batch_size, seed
        self._latest: tuple[int, np.ndarray] = (-1, np.empty(0))

    def __call__(self, step: int) -> np.ndarray:
        epoch, batch = divmod(step, max(1, self.count // self.batch_size))
        known, order = self._latest
        if known != epoch:
            order = _rng(self.seed, _SHUFFLE, epoch).permutation(self.count).astype(np.int32)
            self._latest = (epoch, order)
        return np.resize(order[batch * self.batch_size :][: self.batch_size], self.batch_size)


class BalancedSampler:
    """Batches of as many classes as fit with two images each, in shares as even as can be.

    Every class is equally likely, whatever its size. An image appears twice in a batch only when
    the classes drawn have no others left.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int) -> None:
        self.batch_size, self.seed = batch_size, seed
        self._sizes = np.unique(labels, return_counts=True)[1]
        self._members = np.split(np.argsort(labels, kind="stable"), np.cumsum(self._sizes)[:-1])

    def __call__(self, step: int) -> np.ndarray:
        rng = _rng(self.seed, _BALANCE, step)
        shares = self._shares(rng.permutation(len(self._sizes)))
        drawn = [rng.choice(self._members[c], n, replace=False) for c, n in shares.items()]
        return rng.permutation(np.resize(np.concatenate(drawn), self.batch_size)).astype(np.int32)

    def _shares(self, order: np.ndarray) -> dict[int, int]:
        shares: dict[int, int] = {}
        free = self.batch_size
        for group in order:
            least = min(2, int(self._sizes[group]), self.batch_size)
            if least > free:
                break
            shares[group] = least
            free -= least
        while free and (spare := [c for c, n in shares.items() if n < self._sizes[c]][:free]):
            for group in spare:
                shares[group] += 1
            free -= len(spare)
        return shares
