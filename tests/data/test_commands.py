"""`pib check` and `pib prepare`."""

import argparse
import http.server
import os
import re
import shlex
import sys
import threading

import pytest
import toys
from data import miniatures
from data.offline_tfds import downloads
from data.pictures import pixels, write_classes, write_image

from pib_jax.commands import check, prepare
from pib_jax.data.catalog import open_dataset
from pib_jax.errors import UserError


@pytest.fixture(autouse=True)
def no_downloads(request):
    if "own_server" in request.fixturenames:
        yield
    else:
        with downloads(ConnectionError("No route to host")):
            yield


def run(command, *arguments):
    command.add_arguments(parser := argparse.ArgumentParser())
    command.run(parser.parse_args(map(str, arguments)))


def test_check_prints_classes_counts_and_sizes(tmp_path, capsys):
    write_classes(tmp_path, {"train/cat": 6, "train/dog": 5, "val/dog": 1})
    write_image(tmp_path / "val/cat/wide.png", width=30, height=20)
    run(check, tmp_path)
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[0].endswith("13 images in 2 classes")
    assert "Image sizes: smallest 8x8, median 8x8, largest 30x20" in rows
    assert rows[-6:] == [
        "class train val",
        "cat 6 1",
        "dog 5 1",
        "total 11 2",
        "",
        "No problems found.",
    ]


def test_check_lists_every_kind_of_problem(tmp_path, capsys):
    write_classes(tmp_path, {"train/cat": 6, "train/dog": 2, "val/dog": 1})
    write_image(tmp_path / "test/cat/leak.png", "train/cat/0")
    for number in range(60):
        (tmp_path / f"train/cat/empty{number}.jpg").touch()
    with pytest.raises(UserError, match="60 image"):
        run(check, tmp_path)
    report = capsys.readouterr().out
    assert report.count("the file is empty") == 60
    assert f"across splits: 1\n  {tmp_path}/train/cat/0.png (train, cat) = " in report
    assert "training images): 1\n  dog: 3" in report  # Folds pool train and val.


def test_check_prints_on_a_terminal_that_knows_only_ascii(tmp_path):
    command = ["check", write_classes(tmp_path, {"for\xeat": 1, "sea": 1})]
    output, _ = toys.finish(toys.launch(command, env={"PYTHONIOENCODING": "ascii"}))
    assert "for\\xeat" in output


def test_advice_quotes_the_users_path(tmp_path, caplog):
    folder = write_classes(tmp_path / "my $(photos)", {"a": 1, "b": 1})
    (folder / "a/empty.png").touch()
    open_dataset(str(folder), skip_unreadable=True)
    assert shlex.split(caplog.text.split("`")[1]) == ["pib", "check", str(folder)]


def test_prepare_says_first_what_it_would_fetch(tmp_path, capsys):
    run(prepare, "vtab", "fgvc/nabirds", "--dry_run", "--root", tmp_path / "new")
    plan = " ".join(capsys.readouterr().out.split())
    assert "vtab/eurosat eurosat/rgb:2.0.0, 94.3 MB" in plan
    assert "vtab/clevr_dist shares clevr:3.1.0" in plan
    assert "NWPU-RESISC45.rar" in plan and "kaggle.com" in plan and "nabirds by hand" in plan
    assert "To download: 8" in plan and not (tmp_path / "new").exists()
    with pytest.raises(UserError, match="Did you mean 'vtab'"):
        run(prepare, "vtap")


@pytest.mark.parametrize("name", ["cub", "svhn"])
def test_a_copy_is_lossless_and_serves_as_a_root(tmp_path, capsys, name):
    source, _, _ = miniatures.write(name, tmp_path / "root")
    arguments = (source, "--root", tmp_path / "root", "--copy_to", tmp_path / "travel")
    run(prepare, *arguments)
    (copy,) = (tmp_path / "travel").iterdir()
    original, copied = (open_dataset(source, root=str(tmp_path / r)) for r in ("root", "travel"))
    assert (copied.fingerprint, copied.variant) == (original.fingerprint, "archive")
    assert pixels(copied.splits["trainval"]) == pixels(original.splits["trainval"])

    written = copy.stat().st_ino
    run(prepare, *arguments)
    assert copy.stat().st_ino == written
    copy.write_bytes(copy.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{copy.name} is damaged"):
        open_dataset(str(copy))
    run(prepare, *arguments)
    assert open_dataset(str(copy)).fingerprint == original.fingerprint


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("ModuleNotFoundError(name='tensorflow')", "TensorFlow, which is not installed"),
        ("AttributeError('no _tf_api_names')", r"import beside NumPy \d.*no _tf_api_names"),
    ],
)
def test_a_tensorflow_that_does_not_import_is_named(tmp_path, failure, cause):
    (tmp_path / "tensorflow.py").write_text(f"raise {failure}")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    process = toys.launch(["prepare", "vtab/eurosat", f"--root={tmp_path}"], env=env)
    message = toys.finish(process, status=2)[1]
    assert re.search(rf"{cause}.*pip install '\.\[tfds\]'", message) and "network" not in message


def test_prepare_carries_on_past_tasks_that_need_a_manual_step(tmp_path, capsys):
    miniatures.write("dtd", tmp_path)
    with pytest.raises(UserError, match=r"2 of 3 task.*vtab/resisc45, hta/gtsrb"):
        run(prepare, "resisc45", "hta/gtsrb", "hta/dtd", "--root", tmp_path)
    output = capsys.readouterr()
    assert "hta/dtd: ready (archive; 3 classes; 9 train, 6 val, 6 test)" in output.out
    assert f"{tmp_path}/downloads/manual" in output.err and "GT-final_test.csv" in output.err


@pytest.mark.heavy
def test_a_failed_download_is_named_and_only_it_is_redone(tmp_path, capsys):
    root = tmp_path / "root"
    dtd, food = (miniatures.write(name, tmp_path)[1].parent for name in ("dtd", "food101"))
    with downloads(dtd):
        run(prepare, "hta/dtd", "--root", root)
    with pytest.raises(UserError, match="1 of 2"):
        run(prepare, "hta/food101", "hta/dtd", "--root", root)
    output = capsys.readouterr()
    assert "hta/food101: FAILED\nhta/dtd: ready" in output.out
    assert "No route to host" in output.err and "food-101.tar.gz" in output.err
    with downloads(food):  # DTD's builder would fail on these files.
        run(prepare, "hta/food101", "hta/dtd", "--root", root)
    assert "Downloading and preparing" not in capsys.readouterr().out


@pytest.fixture
def own_server():
    """The address of a local server that has no files."""
    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class NotFound(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)


@pytest.mark.heavy
def test_a_dead_link_gets_the_remedy_through_the_real_downloader(tmp_path, own_server, monkeypatch):
    from tensorflow_datasets.image_classification import dtd

    monkeypatch.setattr(dtd, "_DATA_URL", f"{own_server}/dtd.tar.gz")
    monkeypatch.setattr(dtd.Dtd, "url_infos", {})
    with pytest.raises(UserError, match=r"(?s)dtd\.tar\.gz.*404.*pib prepare vtab/dtd --root="):
        open_dataset("vtab/dtd", root=str(tmp_path))
    assert not list(tmp_path.glob("dtd/*/dataset_info.json"))
