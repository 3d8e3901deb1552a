import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pib_jax.data.loading.sampler import BalancedSampler, ShuffledSampler, first_draws, image_seeds

SEEDS = st.integers(-5, 2**40)


@given(SEEDS, st.integers(0, 2**31), st.lists(st.integers(0, 10**5), min_size=1, max_size=5))
def test_image_seeds_are_numpys_own(seed, step, positions):
    for position, ours in zip(positions, image_seeds(seed, step, positions), strict=True):
        numpys = np.random.SeedSequence(seed % 2**64, spawn_key=(2, step, position))
        assert np.random.PCG64(ours).state == np.random.PCG64(numpys).state
        drawn = first_draws(seed, [0, step], positions)[1, positions.index(position)]
        assert drawn == np.random.default_rng(numpys).integers(8)


@given(st.integers(1, 90), st.integers(1, 40), SEEDS, st.integers(0, 1000))
def test_an_epoch_repeats_no_image_unless_the_set_is_smaller_than_a_batch(n, batch, seed, epoch):
    sampler, steps = ShuffledSampler(np.zeros(n), batch, seed), max(1, n // batch)
    drawn = np.stack([sampler(epoch * steps + step) for step in range(steps)])
    counts = np.bincount(drawn.ravel(), minlength=n)
    assert drawn.shape == (steps, batch) and len(counts) == n
    assert counts.max() - counts.min() <= 1


@given(st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(any), st.integers(2, 33), SEEDS)
def test_balanced_batches_pair_every_class_that_has_a_pair(sizes, batch, seed):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    drawn = BalancedSampler(labels, batch, seed)(7)
    distinct = np.bincount(labels[np.unique(drawn)], minlength=len(sizes))
    present, sizes = distinct > 0, np.array(sizes)
    assert len(drawn) == batch
    assert (distinct >= np.minimum(sizes, 2))[present].all()
    assert present.sum() >= min(np.count_nonzero(sizes), batch // 2)
    assert distinct.sum() == min(batch, sizes[present].sum())
    assert (distinct[present & (distinct < sizes)] >= distinct.max() - 1).all()


@given(st.permutations(range(8)), SEEDS, st.booleans())
def test_a_batch_does_not_depend_on_the_steps_before_it(order, seed, balanced):
    def make():
        labels = np.arange(12) % 3
        return (
            BalancedSampler(labels, 4, seed) if balanced else ShuffledSampler(np.zeros(12), 4, seed)
        )

    used = make()
    for step in order:
        np.testing.assert_array_equal(used(step), make()(step))


def test_seeds_and_epochs_differ():
    labels = np.arange(40) % 4
    for make in (
        lambda s: ShuffledSampler(np.zeros(40), 20, s),
        lambda s: BalancedSampler(labels, 20, s),
    ):
        assert len({make(seed)(step).tobytes() for seed in range(3) for step in range(4)}) == 12


def test_rare_and_common_classes_are_drawn_equally_often():
    labels = np.repeat(range(10), [3] * 5 + [60] * 5)
    sampler = BalancedSampler(labels, 8, 0)
    drawn = np.concatenate([sampler(step) for step in range(1000)])
    np.testing.assert_allclose(np.bincount(labels[drawn]), 800, rtol=0.15)
    assert len(set(drawn)) == len(labels)
