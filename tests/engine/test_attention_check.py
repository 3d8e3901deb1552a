"""The trial of cuDNN on first use. XLA's kernel plays cuDNN's part, with one fault or none."""

import json
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import pytest
from toys import flags, history, result

from pib_jax.engine import attention_check
from pib_jax.engine.attention_check import Shape, cudnn_is_right
from pib_jax.engine.devices import Devices
from pib_jax.main import main

SHAPES = (Shape(2, 198, 247, 2, 64),)
ORIGINAL = jax.nn.dot_product_attention


def right(query, key, value, **options):
    return ORIGINAL(query, key, value, **options | {"implementation": "xla"})


def failing(*_, **__):
    raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED\nin external/xla/stream_executor")


def unmasked(query, key, value, **_):
    return right(query, key, value)


def with_key_gradient(change):
    @jax.custom_vjp
    def spoilt(x):
        return x

    spoilt.defvjp(lambda x: (x, None), lambda _, grad: (change(grad),))
    return lambda query, key, value, **options: right(query, spoilt(key), value, **options)


FAULTS = {
    "failed for 198 queries and 247 keys (CUDNN_STATUS_NOT_SUPPORTED)": failing,
    "output is not finite": lambda *qkv, **kw: right(*qkv, **kw).at[1, 3, 0, 3].set(jnp.nan),
    "output is off by 10%": lambda *qkv, **kw: 1.1 * right(*qkv, **kw),
    "output is off by": unmasked,
    "key gradient is not finite": with_key_gradient(lambda g: g.at[0, 0, 0, 0].set(jnp.inf)),
    "key gradient is off by": with_key_gradient(lambda grad: grad.at[:, 197:].set(0)),
    "key gradient is not finite for": with_key_gradient(lambda g: g.at[:, 247:].set(jnp.nan)),
}


@pytest.fixture
def cudnn(monkeypatch, tmp_path):
    """Installs a kernel under cuDNN's name, as if in a new process with an empty cache."""
    monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path / "cache"))

    def install(kernel):
        def choose(*qkv, **options):
            return (kernel if options["implementation"] == "cudnn" else ORIGINAL)(*qkv, **options)

        cudnn_is_right.cache_clear()
        monkeypatch.setattr(jax.nn, "dot_product_attention", choose)

    yield install
    cudnn_is_right.cache_clear()


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(Devices, "platform", "gpu")
    monkeypatch.setattr(Devices, "_capability", "9.0")


def test_a_right_kernel_passes_well_within_the_limit(cudnn, caplog):
    cudnn(right)
    assert cudnn_is_right(SHAPES, jax.devices()[0]) and not caplog.messages
    errors = attention_check.measure_errors(SHAPES[0], jax.devices()[0])
    assert 0 < max(errors.values()) < attention_check.LIMIT / 3


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_and_told_in_one_line(cudnn, caplog, fault):
    cudnn(FAULTS[fault])
    assert not cudnn_is_right(SHAPES, jax.devices()[0])
    (line,) = caplog.messages
    assert f"cuDNN's {fault}" in line and "\n" not in line


def test_a_verdict_holds_for_its_shapes_until_it_is_deleted(cudnn, tmp_path):
    device = jax.devices()[0]
    cudnn(failing)
    assert not cudnn_is_right(SHAPES, device)
    (stored,) = (tmp_path / "cache" / "attention").iterdir()
    assert json.loads(stored.read_text())["format_version"] == 2
    cudnn(right)
    assert not cudnn_is_right(SHAPES, device)
    assert cudnn_is_right((Shape(2, 6, 9, 2, 8),), device)
    for damage in ("{", "[]", "{}", '{"fault": 3}'):
        stored.write_text(damage)
        cudnn(right)
        assert cudnn_is_right(SHAPES, device), damage
    cudnn(failing)
    assert cudnn_is_right(SHAPES, device)


def test_a_new_driver_or_cudnn_is_tried_again(cudnn, monkeypatch):
    for driver, library, kernel in ((1, 1, failing), (2, 1, right), (1, 2, right)):
        versions = Mock(cuda_driver_get_version=driver.__int__, cudnn_get_version=library.__int__)
        monkeypatch.setattr(attention_check, "cuda_versions", versions)
        cudnn(kernel)
        assert cudnn_is_right(SHAPES, jax.devices()[0]) == (kernel is right)


@pytest.mark.parametrize(
    "message",
    [
        "RESOURCE_EXHAUSTED: Out of memory",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "DNN library initialization failed",
    ],
)
def test_a_busy_card_is_no_verdict(cudnn, message):
    cudnn(Mock(side_effect=RuntimeError(message)))
    assert not cudnn_is_right(SHAPES, jax.devices()[0])
    cudnn(right)
    assert cudnn_is_right(SHAPES, jax.devices()[0])


def test_a_run_goes_on_without_a_faulty_kernel(
    card, cudnn, toy_settings, tmp_path, monkeypatch, capsys
):
    settings = toy_settings | {"train.precision": "auto", "train.epochs": 2}
    for name, kernel in (("padded", FAULTS["output is not finite"]), ("cudnn", right)):
        monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path / f"{name}-cache"))
        cudnn(kernel)
        assert main(flags(settings, tmp_path / name)) == 0
        assert result(tmp_path / name)["attention"] == name
        assert capsys.readouterr().err.count("Using XLA's slower attention") == (name == "padded")
    losses = ([row["train_loss"] for row in history(tmp_path / n)] for n in ("padded", "cudnn"))
    assert next(losses) == pytest.approx(next(losses), rel=0.01)
