"""Paths and modules of other systems: URLs are refused everywhere, and Windows can start."""

import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest
import toys

import pib_jax
from pib_jax.engine import runtime
from pib_jax.errors import UserError
from pib_jax.storage import local_path

URL = "gs://bucket/things"


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path, monkeypatch):
    (desk := tmp_path / "desk").mkdir()
    monkeypatch.chdir(desk)
    yield
    assert not list(desk.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "--config=demo --workdir={url}",
        "--config={url}",
        "--config=folder:{url}",
        "--config=demo --config.data.root={url}",
        "--config=demo --config.model.backbone={url}",
        "--config=demo --extension={url}",
        "suite --config=demo --workdir={url}",
        "suite --config=demo --config.suite.tasks=demo/digits,{url}",
        "suite --config=demo --config.suite.sweep=model.backbone=mae_b16,{url}",
        "evaluate {url}",
        "evaluate {run} --data={url}",
        "evaluate {run} --root={url}",
        "evaluate {run} --backbone={url}",
        "evaluate {run} --report={url}",
        "predict {run} {run} {url}",
        "predict {run} {run} --output={url}",
        "export {run} --output={url}",
        "diagnose {run} --output={url}",
        "diagnose {run} {url} --output=out",
        "check {url}",
        "prepare vtab --dry_run --root={url}",
        "prepare vtab --dry_run --copy_to={url}",
        "prepare vtab --dry_run --manual_dir={url}",
        "speed --output={url}",
    ],
)
def test_every_command_refuses_a_url(command, finished_run, refused):
    words = [word.format(url=URL, run=finished_run) for word in command.split()]
    assert f"{URL} is a URL" in refused(*words)


@pytest.mark.parametrize("name", ["TFDS_DATA_DIR", "PIB_CACHE_DIR"])
def test_a_url_in_the_environment_is_refused(name, vit, tmp_path):
    # RESISC45 must be fetched by hand, so no mistake here can start a download.
    command = ["--config=vtab:resisc45", f"--config.model.backbone={vit}"]
    _, errors = toys.finish(toys.launch(command, env={name: URL}), 2)
    assert f"{URL} is a URL" in errors


@pytest.mark.parametrize("url", [URL, Path(URL)])
def test_the_python_api_refuses_a_url(url, finished_run, toy_settings):
    model, data = pib_jax.load(finished_run), toy_settings["data.source"]
    for call in (
        lambda: pib_jax.fit(url),
        lambda: pib_jax.fit(data, workdir=url),
        lambda: pib_jax.fit(data, backbone=url),
        lambda: pib_jax.fit([url, url], ["a", "b"]),
        lambda: pib_jax.load(url),
        lambda: pib_jax.load(finished_run, backbone=url),
        lambda: model.predict([url]),
        lambda: model.evaluate(url),
        lambda: model.evaluate(report=url),
        lambda: model.export(url),
        lambda: model.diagnose(url),
        lambda: model.diagnose("out", url),
        lambda: model.diagnose("out", data=url),
    ):
        with pytest.raises(UserError, match=f"{URL} is a URL"):
            call()


def test_a_manifest_of_urls_is_refused(tmp_path, refused):
    (tmp_path / "list.csv").write_text(f"path,label\n{URL}/1.jpg,a\n{URL}/2.jpg,b\n")
    assert f"{URL}/1.jpg is a URL" in refused("check", tmp_path / "list.csv")


def test_only_urls_are_refused():
    for path in ("C:/photos", "C:\\photos", "/old/gs:/bucket", "run:1/a", "tfds:dtd", "a/b://c"):
        assert local_path(path) == Path(path)
    for url in ("s3://bucket", "https://host/a.zip", "gs:\\bucket", "file:///a"):
        with pytest.raises(UserError, match="is a URL"):
            local_path(url)


def test_the_program_starts_without_the_resource_module():
    code = (
        "import sys; sys.modules['resource'] = None; from pib_jax.main import main;"
        "sys.exit(main(['--help']) or main(['--config=demo', '--show_config']))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=toys.ROOT, capture_output=True)
    assert done.returncode == 0 and b"demo/digits" in done.stdout, done.stderr


def test_windows_reports_its_peak_working_set(monkeypatch):
    assert runtime.peak_host_memory_mb() >= (psutil.Process().memory_info().rss >> 20) - 8
    peak = types.SimpleNamespace(peak_wset=300 << 20)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: peak)
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(runtime, "sys", types.SimpleNamespace(platform="win32"))
    assert runtime.peak_host_memory_mb() == 300
