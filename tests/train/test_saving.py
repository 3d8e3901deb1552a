"""When a run saves, and what an interruption costs."""

import types

import pytest
import toys
from toys import flags, history, result

from pib_jax.errors import RunError
from pib_jax.main import main
from pib_jax.pipeline.restore import restore
from pib_jax.store.checkpoints import Checkpoints
from pib_jax.train import saving
from pib_jax.train.feed import TrainFeed


def interrupt_at(patch, step):
    batches = TrainFeed.batches

    def interrupted(self, trainable, start, stop):
        yield from batches(self, trainable, start, step)
        raise KeyboardInterrupt

    patch.setattr(TrainFeed, "batches", interrupted)


@pytest.mark.parametrize(
    ("seconds", "busy", "steps"),
    [(0, True, [3, 6, 9]), (35, False, [4, 8, 9]), (35, True, [9]), (99, False, [9])],
)
def test_saves_follow_the_clock(toy_settings, tmp_path, monkeypatch, seconds, busy, steps):
    saved, clock, batches = [], [0], TrainFeed.batches

    def ten_seconds_each(*arguments):
        for batch in batches(*arguments):
            clock[0] += 10
            yield batch

    monkeypatch.setattr(TrainFeed, "batches", ten_seconds_each)
    monkeypatch.setattr(saving, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Checkpoints, "busy", busy)
    monkeypatch.setattr(Checkpoints, "save", lambda _, state, *rest: saved.append(int(state.step)))
    assert main(flags(toy_settings | {"train.save_seconds": seconds}, tmp_path)) == 0
    assert saved == steps and len(history(tmp_path)) == 3


def test_a_run_that_meets_an_error_keeps_its_last_whole_epoch(finished_run, toy_settings, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, 8)
        assert main(flags(toy_settings, tmp_path)) == 1
    assert main(flags(toy_settings | {"train.save_seconds": 5}, tmp_path)) == 0
    assert result(tmp_path)["resumed_from_step"] == 6 and history(tmp_path) == history(finished_run)
    toys.assert_trees_close(restore(tmp_path).trainable, restore(finished_run).trainable, rtol=0)


def test_a_failed_last_save_hides_no_error_and_repeats_no_row(
    finished_run, toy_settings, tmp_path, capsys
):
    def full_disk(*arguments):
        raise RunError("The disk is full.")

    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, 8)
        patch.setattr(Checkpoints, "save", full_disk)
        assert main(flags(toy_settings, tmp_path)) == 1
    message = capsys.readouterr().err
    assert "was not saved. The disk is full." in message and "interrupted" in message
    assert len(history(tmp_path)) == 2 and main(flags(toy_settings, tmp_path)) == 0
    assert result(tmp_path)["resumed_from_step"] == 0 and history(tmp_path) == history(finished_run)
