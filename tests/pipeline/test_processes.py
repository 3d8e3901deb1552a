"""What takes real processes: SIGKILL, a full disk and several hosts."""

import shutil
import time

import pytest
import toys
from toys import finish, flags, history, launch, result, two_hosts

from pib_jax.main import main
from pib_jax.pipeline.restore import restore

EPOCHS = 120


def full_disk(largest_kb):
    """Python would leave bytecode that is cut short, which breaks later imports."""
    return ["bash", "-c", f'ulimit -f {largest_kb}; PYTHONDONTWRITEBYTECODE=1 exec "$@"', "-"]


@pytest.fixture(scope="module")
def settings(toy_settings):
    return toy_settings | {"train.epochs": EPOCHS, "train.learning_rate": 0.003}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    assert main(flags(settings, workdir)) == 0
    return workdir


def saved_step(workdir):
    steps = [path.name for path in workdir.glob("checkpoints/*")]
    return max((int(name) for name in steps if name.isdigit()), default=0)


def kill_when(condition, *processes):
    deadline = time.monotonic() + 240
    try:
        while not condition():
            for process in processes:
                assert process.poll() is None, process.communicate()[1]
            assert time.monotonic() < deadline
            time.sleep(0.001)
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.communicate()


@pytest.mark.heavy
def test_a_run_killed_twice_and_out_of_disk_ends_as_an_unbroken_one(settings, unbroken, tmp_path):
    command = flags(settings | {"train.save_seconds": 0.01}, tmp_path)
    kill_when(lambda: saved_step(tmp_path), launch(command))
    first = saved_step(tmp_path)

    # The log or the next checkpoint hits the limit, whichever comes first.
    _, errors = finish(launch(command, prefix=full_disk(5)), status=1)
    assert "File too large" in errors or "Could not save a checkpoint" in errors
    assert saved_step(tmp_path) >= first
    first = saved_step(tmp_path)

    def in_a_later_save():
        return saved_step(tmp_path) > first and any(tmp_path.glob("checkpoints/*tmp*"))

    kill_when(in_a_later_save, launch(command))
    second = saved_step(tmp_path)
    assert not (tmp_path / "result.json").exists()

    assert main(command) == 0
    assert history(tmp_path) == history(unbroken) and len(history(tmp_path)) == EPOCHS
    assert result(tmp_path)["resumed_from_step"] == second > first
    assert result(tmp_path)["test_accuracy"] == result(unbroken)["test_accuracy"]
    toys.assert_trees_close(restore(tmp_path).trainable, restore(unbroken).trainable, rtol=0)


def test_a_failed_background_save_fails_the_run(toy_settings, tmp_path):
    # One epoch's logs fit in 5 kB. Its checkpoint does not, nor does the table, made first.
    command = flags(toy_settings | {"train.epochs": 1}, tmp_path)
    assert main(command) == 0
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "result.json").unlink()
    _, errors = finish(launch(command, prefix=full_disk(5)), status=1)
    assert "Could not save a checkpoint" in errors and "Traceback" not in errors
    assert not (tmp_path / "result.json").exists()


@pytest.mark.heavy
def test_two_hosts_train_and_resume_with_one_devices_losses(toy_settings, tmp_path):
    settings = toy_settings | {"train.epochs": 6, "model.drop_path": 0.2}
    assert main(flags(settings, tmp_path / "one")) == 0
    run = tmp_path / "two"
    command = flags(settings | {"train.devices": 0, "train.report": True}, run)
    # The second host's clock never says that it is time, and only it makes its batches on devices.
    first = ["--config.train.save_seconds=0.001"]
    second = ["--config.train.save_seconds=9999", "--config.data.resident=on"]
    kill_when(lambda: saved_step(run), *two_hosts(command, first, second))
    primary, other = two_hosts(command)
    try:
        assert "Test" in finish(primary)[0] and "Test" not in finish(other)[0]
    finally:
        other.kill()
    toys.assert_trees_close(history(run), history(tmp_path / "one"), rtol=1e-3, atol=1e-6)
    record = result(run)
    assert (record["devices"], record["test_images"], record["hardware"]["hosts"]) == (4, 203, 2)
    assert 0 < record["resumed_from_step"] < 18
    shared, alone = (restore(path).predictor for path in (run, tmp_path / "one"))
    assert shared.least_contrast == alone.least_contrast > 0
    assert shared.detector.limit == pytest.approx(alone.detector.limit, rel=0.05)
    assert (run / "report.html").exists()
    assert main(["evaluate", str(run)]) == 0


@pytest.mark.heavy
def test_two_hosts_agree_on_the_steps_that_the_clock_allows(toy_settings, tmp_path):
    kept = ("data.source", "data.image_size", "model.backbone", "train.precision")
    settings = {name: toy_settings[name] for name in kept} | {"train.report": False}
    hosts = two_hosts(flags(settings, tmp_path / "run"))
    try:
        assert ["Score" in finish(host)[0] for host in hosts] == [True, False]
    finally:
        hosts[1].kill()
    assert result(tmp_path / "run")["counted_seconds"] < 600
    assert (tmp_path / "run" / "probe.safetensors").exists()


@pytest.mark.heavy
def test_two_hosts_crop_on_their_devices_and_save_when_they_diverge(toy_settings, tmp_path):
    settings = toy_settings | {"train.learning_rate": 1.0, "train.weight_decay": 1000}
    settings |= {"train.epochs": 10, "data.augment": "rrc", "data.resident": "on"}
    assert main(flags(settings, tmp_path / "one")) == 1
    hosts = two_hosts(flags(settings | {"train.devices": 0}, tmp_path / "two"))
    try:
        assert all("diverged at step" in finish(host, status=1)[1] for host in hosts)
    finally:
        hosts[1].kill()
    one, two = history(tmp_path / "one"), history(tmp_path / "two")
    assert saved_step(tmp_path / "two") == two[-1]["step"] == one[-1]["step"]
    assert two[0]["task_loss"] == pytest.approx(one[0]["task_loss"], rel=1e-2)


@pytest.mark.heavy
def test_two_hosts_save_and_stop_when_one_is_told_to(settings, unbroken, tmp_path):
    (file := tmp_path / "stop.py").write_text(toys.signal_at_step("SIGTERM", 7))
    command = flags(settings | {"train.devices": 0}, tmp_path / "run")
    hosts = two_hosts(command, second=[f"--extension={file}"])
    try:
        assert all("A host was told to stop" in finish(host, status=1)[1] for host in hosts)
    finally:
        hosts[1].kill()
    assert 7 <= (step := saved_step(tmp_path / "run")) <= 7 + 16
    assert main(flags(settings, tmp_path / "run")) == 0
    assert result(tmp_path / "run")["resumed_from_step"] == step
    toys.assert_trees_close(
        history(tmp_path / "run")[:9], history(unbroken)[:9], rtol=1e-3, atol=1e-6
    )


CARD = """
import jax
from pib_jax.engine.devices import Devices

Devices.platform, Devices._capability, original = "gpu", "9.0", jax.nn.dot_product_attention

def kernel(*qkv, implementation, **options):
    gain = {gain} if implementation == "cudnn" else 1
    return gain * original(*qkv, **options)

jax.nn.dot_product_attention = kernel
"""


@pytest.mark.heavy
def test_all_hosts_drop_cudnn_if_one_must(toy_settings, tmp_path):
    """Both pass for H100s, and the second one's fused attention is wrong."""
    own = []
    for gain in (1, 2):
        (file := tmp_path / f"card{gain}.py").write_text(
            f"import os; os.environ['PIB_CACHE_DIR'] = {str(tmp_path / str(gain))!r}"
            + CARD.format(gain=gain)
        )
        own.append([f"--extension={file}"])
    settings = toy_settings | {"train.devices": 0, "train.precision": "auto", "train.epochs": 1}
    primary, other = two_hosts(flags(settings, tmp_path / "run"), *own)
    try:
        assert "because another host does" in finish(primary)[1]
        assert "output is off by 100%" in finish(other)[1]
    finally:
        other.kill()
    assert result(tmp_path / "run")["attention"] == "padded"
