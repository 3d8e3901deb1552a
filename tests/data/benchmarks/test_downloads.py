"""Downloads from an unreliable server on loopback, and what is said of data that is missing."""

import hashlib
import http.server
import io
import random
import shlex
import tarfile
import threading
import time
import types

import pytest
from data import miniatures
from data.offline_tfds import import_tfds
from data.pictures import write_image
from huggingface_hub import constants, file_download

from pib_jax.data.benchmarks import download, preparation, transfer
from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.errors import UserError

BLOCK = 1024
DATA = random.Random(0).randbytes(20 * BLOCK)


class Unreliable(http.server.BaseHTTPRequestHandler):
    """Each request takes the next of the server's `faults`: a kind, and the bytes before it."""

    def do_GET(self):
        server = self.server
        fault, count = server.faults.pop(0) if server.faults else ("", None)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        server.paths.append(self.path)
        server.headers.update(self.headers)
        if fault == "missing":
            return self.send_error(404)
        start, size = 0 if fault == "no ranges" else start, len(server.data)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(size - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        self.wfile.write(bytes(size) if fault == "wrong file" else server.data[start:][:count])
        if fault == "stall":
            server.over.wait(60)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", BLOCK)  # 10 MB in real use.
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    monkeypatch.setattr(file_download, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unreliable) as server:
        server.data, server.faults, server.starts, server.headers = DATA, [], [], {}
        server.paths = []
        server.over, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}/a.tar"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def fetch(server, path):
    transfer.fetch([server.url], path, len(DATA), hashlib.sha256(DATA).hexdigest())


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        ([("drop", 2 * BLOCK)] * 8, range(0, 17, 2)),
        ([("stall", 5 * BLOCK)], [0, 5]),
        ([("drop", 5 * BLOCK), ("no ranges", None)], [0, 5]),
    ],
)
def test_a_broken_transfer_goes_on_where_it_stopped(server, tmp_path, monkeypatch, faults, starts):
    monkeypatch.setenv("HF_TOKEN", "not-for-this-server")
    server.faults, began = list(faults), time.monotonic()
    fetch(server, tmp_path / "a.tar")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [DATA]
    assert server.starts == [BLOCK * start for start in starts] and time.monotonic() - began < 30
    assert "not-for-this-server" not in str(server.headers)


def test_a_dead_server_is_given_up_and_the_next_call_resumes(server, tmp_path):
    server.faults = [("drop", 5 * BLOCK), *[("drop", 0)] * 20]
    with pytest.raises(UserError, match=r"a\.tar\. The next try starts at 25%"):
        fetch(server, tmp_path / "a.tar")
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar.partial"]
    server.faults, server.starts = [], []
    fetch(server, tmp_path / "a.tar")
    assert (tmp_path / "a.tar").read_bytes() == DATA and server.starts == [5 * BLOCK]


def test_the_hubs_offline_switch_does_not_stop_a_data_set(server, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fetch(server, tmp_path / "a.tar")
    assert (tmp_path / "a.tar").read_bytes() == DATA and constants.HF_HUB_OFFLINE


def test_a_kill_after_the_last_byte_costs_no_request(server, tmp_path):
    (tmp_path / "a.tar.partial").write_bytes(DATA)
    fetch(server, tmp_path / "a.tar")
    assert (tmp_path / "a.tar").read_bytes() == DATA and not server.starts


def test_pieces_that_do_not_fit_are_deleted(server, tmp_path):
    (tmp_path / "a.tar.partial").write_bytes(b"of another file")
    with pytest.raises(UserError, match="wrong checksum"):
        fetch(server, tmp_path / "a.tar")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def dtd(server, tmp_path, monkeypatch):
    """Points the real DTD builder at the server, and returns its table of checksums."""
    tfds = import_tfds()
    from tensorflow_datasets.image_classification import dtd

    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(miniatures.write("dtd", tmp_path / "original")[1], "dtd")
    server.data = buffer.getvalue()
    digest = hashlib.sha256(server.data).hexdigest()
    size = tfds.core.utils.Size(len(server.data))
    known = {server.url: tfds.core.download.checksums.UrlInfo(size, digest, "a.tar")}
    monkeypatch.setattr(dtd, "_DATA_URL", server.url)
    monkeypatch.setattr(dtd.Dtd, "url_infos", known)
    return known


@pytest.mark.heavy
def test_a_real_builder_resumes_and_then_reuses_its_download(server, dtd, tmp_path):
    server.faults = [("stall", 8 * BLOCK), ("missing", 0)]
    with pytest.raises(UserError, match=r"(?s)404.*next try starts at.*pib prepare hta/dtd"):
        open_dataset("hta/dtd", root=str(tmp_path))
    assert [path.suffix for path in tmp_path.glob("downloads/dtd/*")] == [".partial"]
    assert len(open_dataset("hta/dtd", root=str(tmp_path)).splits["train"]) == 9
    (tmp_path / "dtd").rename(tmp_path / "first build")
    assert open_dataset("hta/dtd", root=str(tmp_path)).variant == "tfds"
    assert server.starts == [0, 8 * BLOCK, 8 * BLOCK]


@pytest.mark.heavy
def test_a_file_without_a_checksum_times_out_and_leaves_nothing(server, dtd, tmp_path, monkeypatch):
    dtd.clear()
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 1)
    server.faults = [("stall", 8 * BLOCK)]
    with pytest.raises(UserError, match="timed out"):
        open_dataset("hta/dtd", root=str(tmp_path))
    assert [path.name for path in tmp_path.glob("downloads/dtd/*")] == ["extracted"]


@pytest.mark.heavy
@pytest.mark.parametrize("fault", [("missing", 0), ("wrong file", None)])
def test_a_mirror_stands_in_for_a_host_that_fails(server, dtd, tmp_path, monkeypatch, fault):
    monkeypatch.setitem(download.MIRRORS, "a.tar", server.url.replace("a.tar", "mirror"))
    server.faults = [fault]
    assert len(open_dataset("hta/dtd", root=str(tmp_path)).splits["train"]) == 9
    assert server.paths == ["/a.tar", "/mirror"]


@pytest.mark.heavy
def test_a_file_fetched_by_hand_is_verified_and_used(server, dtd, tmp_path):
    (by_hand := tmp_path / "mine").mkdir()
    (by_hand / "a.tar").write_bytes(server.data + bytes(512))
    with pytest.raises(UserError, match="wrong checksum"):
        read_listing("hta/dtd", str(tmp_path), by_hand)
    (by_hand / "a.tar").write_bytes(server.data)
    assert read_listing("hta/dtd", str(tmp_path), by_hand).variant == "tfds" and not server.paths


@pytest.mark.heavy
def test_what_tfds_itself_has_downloaded_is_not_fetched_again(server, dtd, tmp_path):
    download.make_builder("dtd", tmp_path).download_and_prepare()
    (tmp_path / "dtd").rename(tmp_path / "first build")
    assert read_listing("hta/dtd", str(tmp_path)).variant == "tfds" and len(server.paths) == 1


def test_eurosats_mirror_is_for_the_file_that_tfds_lists(tmp_path):
    files = download.downloads(download.make_builder("eurosat/rgb", tmp_path))
    assert list(files) == ["EuroSAT.zip"] and "torchgeo/eurosat" in download.MIRRORS["EuroSAT.zip"]


def test_missing_says_what_to_do_and_touches_nothing(tmp_path):
    miniatures.write("dtd", root := tmp_path / "my data")
    before = set(tmp_path.rglob("*"))
    absent = ["vtab/eurosat", "vtab/retinopathy", "vtab/sun397", "hta/gtsrb", "tfds:beans"]
    absent += ["tfds:beanz", str(tmp_path / "photos")]
    advice = preparation.missing(["hta/dtd", "demo/digits", str(root), *absent], str(root))
    assert list(advice) == absent and set(tmp_path.rglob("*")) == before
    eurosat, retinopathy, sun, gtsrb, beans, beanz, photos = advice.values()
    command = ["pib", "prepare", "vtab/eurosat", f"--root={root}"]
    assert "(94.3 MB)" in eurosat and shlex.split(eurosat.split("`")[1]) == command
    assert "(about 96 GB by hand and 1.2 MB)" in retinopathy and "kaggle.com" in retinopathy
    assert all(name in sun for name in download.downloads(download.make_builder("sun397", root)))
    assert "Unpack the official archives" in gtsrb and "pib prepare tfds:beans" in beans
    assert "Did you mean 'beans'" in beanz and "does not exist" in photos


def test_the_plan_gives_retinopathys_real_size(tmp_path):
    plan = preparation.plan(["vtab/diabetic_retinopathy"], tmp_path, None)
    assert "about 96 GB by hand" in plan


@pytest.mark.parametrize(("images", "official"), [(6084, True), (6085, True), (6086, False)])
def test_both_of_caltechs_sizes_are_official(tmp_path, images, official):
    first = write_image((folder := tmp_path / "caltech101") / "first.png")
    for split, count in {"train800": 800, "val200": 200, "test": images}.items():
        for number in range(count):
            (folder / f"{split}{number}.png").hardlink_to(first)
        lines = (f"{split}{number}.png {number % 102}\n" for number in range(count))
        (folder / f"{split}.txt").write_text("".join(lines))
    assert read_listing("vtab/caltech101", str(tmp_path)).official == official
