"""Finding and reading checkpoints, with nothing but NumPy to write them."""

import http.server
import json
import os
import pickle
import shlex
import threading
import zipfile

import ml_dtypes
import numpy as np
import pytest
import toys
from safetensors.numpy import save_file

from pib_jax.errors import UserError
from pib_jax.models.backbone import load_backbone
from pib_jax.models.weights import convert, locate
from pib_jax.models.weights.checkpoint import CheckpointFiles


@pytest.mark.parametrize("weights", [toys.vit_weights(), toys.swin_weights()], ids=["vit", "swin"])
def test_any_missing_tensor_is_an_error(tmp_path, weights):
    for name in weights:
        toys.write_checkpoint(tmp_path, {k: v for k, v in weights.items() if k != name})
        with pytest.raises(UserError):
            load_backbone(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.1.mlp.fc2.bias": None}, r"lacks the tensor blocks\.1\.mlp\.fc2\.bias"),
        ({"norm_pre.weight": np.ones(16, "f")}, r"does not: norm_pre\.weight"),
        (
            {"blocks.1.norm1.bias": np.ones(15, "f")},
            r"norm1\.bias has shape \(15,\); expected \(16,\)",
        ),
        ({"pos_embed": np.ones((1, 7, 16), "f")}, "square grid"),
        ({"norm.bias": np.full(16, np.nan, "f")}, "not finite"),
    ],
)
def test_the_faulty_tensor_is_named(tmp_path, change, message):
    weights = {k: v for k, v in (toys.vit_weights() | change).items() if v is not None}
    with pytest.raises(UserError, match=message):
        load_backbone(str(toys.write_checkpoint(tmp_path, weights)))


def test_a_lost_last_block_is_noticed_from_the_config(tmp_path):
    with pytest.raises(UserError, match=r"lacks the tensor blocks\.2"):
        load_backbone(str(toys.write_checkpoint(tmp_path, toys.vit_weights(), depth=3)))


def test_the_fingerprint_follows_the_function_not_the_file(tmp_path, vit):
    weights = toys.vit_weights()
    same = toys.write_checkpoint(tmp_path / "a", weights | {"head.weight": np.ones((2, 16), "f")})
    others = [
        toys.write_checkpoint(tmp_path / "b", toys.vit_weights(seed=1)),
        toys.write_checkpoint(tmp_path / "c", weights, num_heads=4),
        toys.write_checkpoint(tmp_path / "d", weights, act_layer="gelu_tanh"),
    ]
    assert load_backbone(str(same)).fingerprint == load_backbone(str(vit)).fingerprint
    assert len({load_backbone(str(folder)).fingerprint for folder in (vit, *others)}) == 4


def test_bfloat16_shards_load(tmp_path):
    weights = {k: v.astype(ml_dtypes.bfloat16) for k, v in toys.vit_weights().items()}
    whole = load_backbone(str(toys.write_checkpoint(tmp_path, weights)))
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for shard in set(places.values()):
        save_file({k: v for k, v in weights.items() if places[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert load_backbone(str(tmp_path)).fingerprint == whole.fingerprint


def test_conversion_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path / "cache"))
    files = CheckpointFiles.at(toys.write_checkpoint(tmp_path / "swin", toys.swin_weights()))
    first, identity = convert.convert(files)
    (cached,) = (tmp_path / "cache" / "backbones").iterdir()
    written = cached.stat().st_ino
    again, _ = convert.convert(files)
    assert cached.stat().st_ino == written
    assert (again.architecture, again.pixels) == (first.architecture, first.pixels)
    toys.assert_trees_close(again.params, first.params, rtol=0)
    cached.write_bytes(b"torn")
    assert convert.convert(files)[1] == identity
    toys.write_checkpoint(tmp_path / "swin", toys.swin_weights() | {"norm.bias": np.ones(16, "f")})
    assert convert.convert(files)[1] != identity


def test_loads_in_one_process_share_the_weights(vit):
    assert load_backbone(str(vit)) is load_backbone(str(vit / "model.safetensors"))


def test_a_bare_file_must_be_told_what_it_does_not_say(tmp_path):
    save_file(toys.vit_weights(), path := tmp_path / "mine.safetensors")
    with pytest.raises(UserError, match=r"Set model\.heads"):
        load_backbone(str(path))
    backbone = load_backbone(str(path), heads=2)
    with pytest.raises(UserError, match=r"Set model\.pixel_mean"):
        backbone.pixel_statistics((), ())
    assert backbone.pixel_statistics((0.4,), (0.2,)) == ((0.4,) * 3, (0.2,) * 3)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(tmp_path, zipped):
    payload = pickle.dumps({"model": {"cls_token": MakesAFolder(tmp_path / "ran")}}, protocol=2)
    if zipped:
        with zipfile.ZipFile(tmp_path / "odd.pth", "w") as archive:
            archive.writestr("odd/data.pkl", payload)
    else:
        (tmp_path / "odd.pth").write_bytes(payload)
    np.savez(tmp_path / "odd.npz", cls=np.array([MakesAFolder(tmp_path / "ran")], object))
    for name in ("odd.pth", "odd.npz"):
        with pytest.raises(UserError, match=name):
            load_backbone(str(tmp_path / name))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["cut.safetensors", "cut.pth", "cut.npz"])
def test_half_a_download_is_explained(tmp_path, vit, name):
    (tmp_path / name).write_bytes((vit / "model.safetensors").read_bytes()[:500])
    with pytest.raises(UserError, match="fetch it again"):
        load_backbone(str(tmp_path / name))


def test_a_name_off_the_hub_gives_the_command_and_then_finds_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PIB_CACHE_DIR", str(tmp_path / "my cache"))
    with pytest.raises(UserError, match=r"CC-BY-NC-4\.0") as caught:
        locate.locate("moco_v3_b16")
    *_, target, address = shlex.split(str(caught.value).splitlines()[-1])
    assert address == locate.BACKBONES["moco_v3_b16"].official
    (tmp_path / "my cache" / "downloads").mkdir(parents=True)
    (tmp_path / target).touch()
    assert str(locate.locate("moco_v3_b16")) == target


def test_a_gated_model_says_how_to_get_access(tmp_path, toy_settings):
    class GatedHub(http.server.BaseHTTPRequestHandler):
        """Like the Hub, it lists a gated model's files and refuses to send them."""

        def do_GET(self):
            files = [{"type": "file", "path": "config.json", "size": 2, "oid": "0" * 40}]
            about = {"id": "a/b", "sha": "1" * 40, "siblings": [{"rfilename": "config.json"}]}
            body = json.dumps(files if "/tree/" in self.path else about).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        flags = toys.flags(toy_settings | {"model.backbone": "a/b"}, tmp_path / "run")
        _, errors = toys.finish(toys.launch(flags, env=hub | {"HF_HUB_OFFLINE": "0"}), 2)
        server.shutdown()
    assert "a/b is a gated model" in errors and "hf auth login" in errors


def test_no_network_is_a_user_error_with_a_remedy(tmp_path, toy_settings):
    settings = toy_settings | {"model.backbone": "vit_b16_in21k"}
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    _, errors = toys.finish(toys.launch(toys.flags(settings, tmp_path / "run"), env=offline), 2)
    assert (
        "Cannot download google/vit-base-patch16-224-in21k" in errors and "ViT-B_16.npz" in errors
    )
    assert "Traceback" not in errors and not (tmp_path / "run").exists()
