import gc
import threading
import weakref

import numpy as np
import pytest
from data.pictures import noise

from pib_jax.data.dataset import ArraySource, Subset
from pib_jax.data.images import ImageError
from pib_jax.data.loading.loader import EvalLoader, Plan, TrainLoader
from pib_jax.data.loading.transforms import Transform
from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec

AUGMENTATIONS = ("none", "flip", "d4", "crop", "rrc")


class Counting(ArraySource):
    def __init__(self, count=50):
        super().__init__([noise(i, 10 + i % 3, 12) for i in range(count)], np.arange(count) % 5)
        self.reads = []

    def __getitem__(self, index):
        self.reads.append(index)
        return super().__getitem__(index)


def loader(augment="d4", source=None, **options):
    options = {"batch_size": 20, "seed": 3, "balanced": True} | options
    return TrainLoader(source or Counting(), Transform(InputSpec(8), augment), **options)


def stacked(batches):
    return [np.stack(field) for field in zip(*batches, strict=True)]


@pytest.mark.parametrize("augment", AUGMENTATIONS)
@pytest.mark.parametrize("balanced", [True, False])
def test_batches_do_not_depend_on_cache_workers_resume_or_shards(augment, balanced):
    def run(start=0, **options):
        return stacked(loader(augment, balanced=balanced, **options).batches(start, 6))

    whole = run()
    np.testing.assert_equal(run(cache_bytes=0, workers=1), whole)
    np.testing.assert_equal(run(cache_bytes=2000, workers=5), whole)
    np.testing.assert_equal(run(3), [field[3:] for field in whole])
    shards = zip(*(run(shard=(index, 4)) for index in range(4)), strict=True)
    np.testing.assert_equal([np.concatenate(field, axis=1) for field in shards], whole)
    assert [field.dtype for field in whole] == [np.uint8, np.int32, bool]
    assert whole[0].shape == (6, 20, 8, 8, 3) and whole[2].all()


@pytest.mark.parametrize("augment", ["none", "flip", "d4"])
def test_a_plan_over_resident_pixels_gives_the_streamed_batch(augment):
    resident = loader(augment, shard=(1, 2))
    pixels = resident.resident()
    for step, batch in enumerate(loader(augment, shard=(1, 2), cache_bytes=0).batches(0, 3)):
        plan = Plan(*(field[step] for field in resident.plan(range(3))))
        made = [np.rot90(pixels[i], k)[:, :: -1 if f else 1] for i, k, f in zip(*plan, strict=True)]
        np.testing.assert_array_equal(made, batch.image)
        np.testing.assert_array_equal(plan.indices % 5, batch.label)
        assert [field.dtype for field in plan] == [np.int32, np.int32, bool]


def test_the_boxes_and_flips_are_those_of_release_0_1():
    y, x = np.mgrid[:180, :250]
    source = ArraySource([np.uint8(np.dstack([x, y, x]))], [0])
    rrc = TrainLoader(
        source, Transform(InputSpec(224), "rrc"), batch_size=4, seed=7, balanced=False
    )
    ((cuts, _),) = rrc.cuts(11, 12)
    assert [(*cut.pixels[0, 0, :2], *cut.pixels.shape[1::-1], cut.flip) for cut in cuts] == [
        (29, 41, 111, 101, False),
        (33, 5, 216, 170, False),
        (51, 68, 109, 91, True),
        (56, 3, 138, 175, False),
    ]


def test_nothing_is_resident_when_cropped_or_too_large():
    assert loader("crop").resident() is None
    assert loader(cache_bytes=50 * 8 * 8 * 3 - 1).resident() is None


def test_loaders_share_pixels_and_release_them_with_the_source():
    source = Counting()
    pixels = weakref.ref(loader(source=source).resident())
    list(loader("flip", source, seed=9).batches(0, 5))
    list(EvalLoader(source, Transform(InputSpec(8)), batch_size=7))
    assert sorted(source.reads) == list(range(50))
    del source
    gc.collect()
    assert pixels() is None


def test_the_cache_stays_within_its_budget():
    source = Counting(40)
    limited = loader(source=source, balanced=False, workers=1, cache_bytes=10 * 8 * 8 * 3)
    list(limited.batches(0, 2 * limited.steps_per_epoch))
    assert len(source.reads) == 40 + 30


def test_a_shard_decodes_only_its_share():
    half = loader(shard=(1, 2))
    list(half.batches(0, 1))
    assert (
        sorted(half.source.reads) == sorted(half.plan(range(1)).indices[0])
        and len(half.source.reads) == 10
    )


def test_a_set_smaller_than_the_batch_repeats():
    small = loader(source=Counting(3), balanced=False)
    assert small.steps_per_epoch == 1
    assert set(np.bincount(next(small.batches(0, 1)).label)) == {6, 7}


def test_closing_stops_the_work_and_the_threads():
    before, endless = set(threading.enumerate()), loader(cache_bytes=0, workers=2)
    batches = endless.batches(0, 10**9)
    next(batches)
    batches.close()
    assert set(threading.enumerate()) <= before
    assert len(endless.source.reads) <= 5 * 20


def test_a_file_lost_during_a_run_is_an_error_not_another_image(tmp_path):
    source = ArraySource([noise(0), tmp_path / "lost.png"], [0, 1])
    with pytest.raises(ImageError, match=r"lost\.png"):
        list(loader(source=source).batches(0, 1))


@pytest.mark.parametrize("shards", [1, 4])
def test_evaluation_counts_203_images_as_203(shards):
    source, transform = Counting(203), Transform(InputSpec(8), "rrc")
    loaders = [
        EvalLoader(source, transform, batch_size=64, shard=(i, shards)) for i in range(shards)
    ]
    fields = zip(*map(stacked, loaders), strict=True)
    image, label, mask = (np.concatenate(field, axis=1) for field in fields)
    assert len(loaders[0]) == len(mask) == 4
    np.testing.assert_array_equal(mask.ravel(), np.arange(256) < 203)
    np.testing.assert_array_equal(label[mask], source.labels)
    np.testing.assert_array_equal(image[mask], [transform.evaluate(im) for im, _ in source])


@pytest.mark.parametrize(("cache_bytes", "read_again"), [(1 << 20, 0), (1000, 45), (0, 50)])
def test_evaluation_repeats_and_caches_as_much_as_fits(cache_bytes, read_again):
    again = EvalLoader(Counting(), Transform(InputSpec(8)), batch_size=16, cache_bytes=cache_bytes)
    np.testing.assert_equal(stacked(again), stacked(again))
    assert len(again.source.reads) == 50 + read_again


def test_views_keep_images_labels_and_names_together():
    source = Counting()
    view = Subset(Subset(source, [14, 7, 3]), [1, 2, 0])
    assert [label for _, label in view] == [2, 3, 4]
    assert view.name(2) == "image[14]"
    np.testing.assert_array_equal(view[1][0], source.images[3])


def test_impossible_requests_are_refused():
    with pytest.raises(UserError, match="multiple of 3"):
        loader(shard=(0, 3))
    with pytest.raises(UserError, match="one label per image"):
        ArraySource([noise(0)], [0, 1])
    with pytest.raises(UserError, match="whole numbers"):
        ArraySource([noise(0)], [0.5])
