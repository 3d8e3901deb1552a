"""Settings that every test shares: four virtual CPU devices, a scratch cache, and `--all`."""

import csv
import gc
import os
import shutil
import signal
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import shapes
import submitit  # noqa: F401 (imported later, it has absl close the stream that pytest captures)
from hypothesis import settings

from pib_jax.engine import runtime

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The models are tiny and compiling is most of the time, so LLVM need not optimise them.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
if version("jaxlib").startswith("0.10."):
    # XLA's older code generator compiles in under half the time. jaxlib 0.12 refuses the flag.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
runtime.set_xla_flags()  # As the program does, so that its runs equal ours to the last bit.
os.environ["OMP_NUM_THREADS"] = "1"  # Beside another worker, PyTorch's threads wait for each other.
os.environ["NO_GCE_CHECK"] = "true"
# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Loading Triton after TensorFlow crashes the process, and PyTorch needs it only on a GPU.
sys.modules["triton"] = None

# Every call in these checks its shape annotations, such as Float[Array, "B N D"].
shapes.install(["pib_jax.models", "pib_jax.losses"])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked heavy")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("heavy")])
        items[:] = [item for item in items if not item.get_closest_marker("heavy")]


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """Keeps the tests out of the user's own cache and TFDS folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        patch.setattr("pib_jax.pipeline.machine._SECONDS", 0.1)
        yield


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_code():
    """Each compiled function holds memory mappings, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def restored_tables():
    """Whatever an extension adds is gone after its test."""
    import pib_jax.extend  # noqa: F401 (it fills the tables with the built-in parts)
    from pib_jax.config.extensions import OWN_NAMES, SOURCES
    from pib_jax.config.keys import KEYS
    from pib_jax.config.presets import METHODS
    from pib_jax.models.published import BACKBONES
    from pib_jax.registry import (
        CUSTOM_BACKBONES,
        HEADS,
        OUTPUT_LOSSES,
        PEFT,
        PROMPT_TRANSFORMS,
        REGULARISERS,
        RULES,
    )
    from pib_jax.store.tracking import CALLBACKS

    tables = OWN_NAMES, SOURCES, KEYS, METHODS, REGULARISERS, CUSTOM_BACKBONES, PEFT
    tables += OUTPUT_LOSSES, PROMPT_TRANSFORMS, CALLBACKS, BACKBONES, HEADS, RULES
    copies = [dict(table) for table in tables]
    yield
    for table, copy in zip(tables, copies, strict=True):
        table.clear()
        table.update(copy)


@pytest.fixture(scope="session")
def require():
    """Returns a path of reference material; without it the test skips, or fails in CI."""

    def check(path):
        if not Path(path).exists():
            stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            stop(f"{path} is missing: it is reference material that a clone does not include")
        return Path(path)

    return check


@pytest.fixture(scope="session")
def shared_archive(require, tmp_path_factory):
    """Unpacks `../shared/data/NAME.tar.gz` once, and returns the one folder in it."""
    unpacked = {}

    def unpack(name):
        if name not in unpacked:
            target = tmp_path_factory.mktemp(name)
            with tarfile.open(require(SHARED / "data" / f"{name}.tar.gz")) as archive:
                archive.extractall(target, filter="data")
            (unpacked[name],) = filter(Path.is_dir, target.iterdir())
        return unpacked[name]

    return unpack


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    import toys

    return toys.write_checkpoint(tmp_path_factory.mktemp("vit"), toys.vit_weights())


@pytest.fixture(scope="session")
def swin(tmp_path_factory):
    import toys

    return toys.write_checkpoint(tmp_path_factory.mktemp("swin"), toys.swin_weights())


@pytest.fixture(scope="session")
def toy_settings(tmp_path_factory, vit):
    """A run of nine steps. Tests that keep its shapes share one compiled step."""
    import toys

    return {
        "recipe": "paper",
        "data.source": str(toys.write_lists(tmp_path_factory.mktemp("colours"))),
        "data.image_size": toys.SIZE,
        "data.augment": "d4",
        "model.backbone": str(vit),
        "model.prompt_length": 3,
        "train.epochs": 3,
        "train.batch_size": 16,
        "train.learning_rate": 0.03,
        "train.rate_scale.head": 1.0,
        "train.precision": "float32",
        "train.devices": 1,
    }


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, toy_settings):
    """Do not change it; copy it first."""
    import toys

    from pib_jax.main import main

    workdir = tmp_path_factory.mktemp("finished") / "run"
    assert main(toys.flags(toy_settings, workdir)) == 0
    return workdir


@pytest.fixture
def own_run(finished_run, tmp_path):
    """A copy of the finished run that a test may change."""
    return shutil.copytree(finished_run, tmp_path / "own_run")


@pytest.fixture
def table(capsys):
    """Runs the program, and returns the rows that it prints, without a formula's apostrophe."""
    from pib_jax.main import main

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 0
        rows = csv.DictReader(capsys.readouterr().out.splitlines())
        return [{name: cell.removeprefix("'") for name, cell in row.items()} for row in rows]

    return run


@pytest.fixture
def own_data(toy_settings, tmp_path):
    """A copy of the toy data that a test may change."""
    return shutil.copytree(toy_settings["data.source"], tmp_path / "data")


@pytest.fixture
def refused(capsys):
    """Runs the program on bad input, and returns its one short message."""
    from pib_jax.main import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        message = capsys.readouterr().err
        assert status == 2, message
        assert "Traceback" not in message and len(message) < 1500
        return message

    return run
