"""Config files, flags, recipes and methods."""

import dataclasses
import json
import runpy
import subprocess
import sys

import pytest
import toys

from pib_jax.config import default_config
from pib_jax.config.build import flatten
from pib_jax.config.files import parse_overrides, read_config
from pib_jax.config.keys import COMMON, KEYS, SUITE_KEYS
from pib_jax.config.presets import METHODS
from pib_jax.data.benchmarks.tasks import BENCHMARKS
from pib_jax.main import main
from pib_jax.pipeline.request import default_workdir, run_config
from pib_jax.suite.planning import make_plan


def resolved(spec, **settings):
    overrides = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
    return run_config(read_config(spec, overrides))


def test_the_bare_vtab_config_is_the_papers():
    config = resolved(str(toys.ROOT / "configs" / "vtab.py"))
    assert (config.data.source, config.model.backbone) == ("vtab/eurosat", "vit_b16_in21k")
    assert (config.model.prompt_length, config.data.augment, config.data.balanced) == (
        50,
        "none",
        True,
    )
    assert (config.train.epochs, config.train.batch_size, config.train.learning_rate) == (
        100,
        64,
        1e-3,
    )
    assert config.loss.routing and config.loss.weights.compression == (0.01, 0.1)
    assert (resolved("fgvc:cub").model.prompt_length, resolved("hta").data.augment) == (10, "rrc")


def test_recipe_then_method_then_user():
    assert resolved("vtab:kitti", recipe="release").model.peft == ("ssf",)
    assert resolved("vtab:kitti", recipe="release", method="linear").model.peft == ()
    mine = resolved(
        "vtab:kitti", recipe="release", method="lora", model__peft="bias", train__learning_rate=1e-3
    )
    assert (mine.model.peft, mine.train.learning_rate) == (("bias",), 1e-3)
    assert resolved("vtab:cifar100", recipe="release").train.optimizer == "sgd"


@pytest.mark.parametrize("recipe", ["paper", "release"])
def test_the_matched_methods_differ_only_in_their_losses(recipe):
    for task in BENCHMARKS["vtab"]:
        given = {"data.source": task, "recipe": recipe}
        vpt, *others = (
            flatten(run_config(given | {"method": m})) for m in ("vpt", "pib", "pib_routed")
        )
        changed = {key for other in others for key in other if other[key] != vpt[key]}
        assert changed == {"method", "loss.terms", "loss.routing"}


def test_the_release_recipe_has_the_authors_totals():
    """Counts that their README and per-task files give."""
    configs = [
        run_config({"data.source": task, "recipe": "release"}) for task in BENCHMARKS["vtab"]
    ]
    assert sum(bool(config.model.peft) for config in configs) == 6
    assert sum(config.data.augment != "none" for config in configs) == 11
    assert sum(config.train.epochs == 300 for config in configs) == 2
    assert resolved("hta:svhn", recipe="release").data.augment == "crop"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--config.model.prompt_layers=(1, 3)"], (1, 3)),
        (["--config.model.prompt_layers=[1,3]"], (1, 3)),
        (["--config.model.prompt_layers", "3"], (3,)),
        (["--config.model.prompt_layers="], ()),
        (["--config.model.peft=('lora',\"ssf\")"], ("lora", "ssf")),
        (["--config.loss.weights.compression=0.05"], (0.05,)),
        (["--config.data.balanced", "false"], False),
        (["--config.train.remat"], True),
        (["--config.train.learning_rate=1"], 1.0),
        (["--config.train.epochs=1e2"], 100),
        (["--config.data.root=a=b, (c)"], "a=b, (c)"),
    ],
)
def test_values_as_people_type_them(flags, expected):
    (value,) = parse_overrides(flags).values()
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.epoch=3", "Did you mean 'train.epochs'"),
        ("--config.method=pibrouted", "Did you mean 'pib_routed'"),
        ("--config.recipe=mine", "paper, release"),
        ("--config.train.epochs=2.5", "train.epochs takes a whole number"),
        ("--config.train.epochs=0", "at least 1"),
        ("--config.train.save_seconds=-1", "at least 0 and at most 86,400"),
        ("--config.data.cache_mb=-2", "at least -1"),
        ("--config.train.epochs", "needs a value"),
        ("--config.train.learning_rate=nan", "takes a number"),
        ("--config.train.learning_rate=0,01", "takes a number"),
        ("--config.data.balanced=maybe", "True or False"),
        ("--config.data.augment=flips", "Did you mean 'flip'"),
        ("config.seed=1", "--config.seed=VALUE"),
        ("--epochs=3", "--config.train.epochs=VALUE"),
        ("--config.data.source=/no/such/folder", "does not exist"),
        ("--config.data.source=vtab/eurosatt", "Did you mean 'vtab/eurosat'"),
        ("--config.model.backbone=dinov2_s", "Did you mean 'dinov2_s14'"),
        ("--config.model.backbone=/no/such/model", "no file or folder"),
        ("--config.model.peft=lorra", "Did you mean 'lora'"),
        ("--config.loss.terms=compresion", "Did you mean 'compression'"),
        ("--config.loss.alpha=1,2,3", "loss.alpha needs 1, 2 or 2 values"),
        ("--config.model.prompt_layers=1,3", "blocks 1 to 2"),
        ("--config.model.prompt_layers=2,1", "in order"),
        ("--config.model.prompt_lengths=1,2,3", "3 values for 2 prompted layers"),
        ("--config.model.prompt_length=0", "method=linear"),
        ("--config.data.image_size=20", "Use 16 or 24"),
        ("--config.train.devices=3", "Use 15 or 18"),
        ("--config.train.devices=9", "JAX sees 4"),
        ("--processes=2", "--coordinator"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(
    refused, toy_settings, tmp_path, flag, message
):
    assert message in refused(*toys.flags(toy_settings, tmp_path / "run"), flag)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=vtabb"], "Did you mean 'vtab'"),
        (["--config=mine.py"], "no config file mine.py"),
        (["--config=folder"], "--config=folder:ARG"),
        (["--config=demo:x"], "takes no argument"),
        (["--workdir=x"], "--config"),
        (["evalute", "x"], "Did you mean 'evaluate'"),
        (["evaluate", "x", "--config.seed=1"], "Unexpected argument"),
        (["check", "my", "photos"], "with spaces in quotes"),
        (["evaluate", "/no/such/run"], "is not a run"),
    ],
)
def test_a_bad_command_line(refused, arguments, message):
    assert message in refused(*arguments)


def test_a_config_file_of_ones_own(tmp_path, refused, capsys):
    lines = [
        "from pib_jax.config import default_config",
        "def get_config():",
        "    config = default_config()",
        "    config.data.source = 'demo/digits'",
        "    config.loss.weights.compression = 0.2",
        "    return config",
    ]
    (path := tmp_path / "mine.py").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert main([f"--config={path}", "--show_config"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"]["weights"]["compression"] == [0.2]
    path.write_text("\n".join(lines).replace("weights.compression", "weights.compresion"))
    assert "mine.py, line 5" in refused(f"--config={path}")
    path.write_text("\n".join(lines).replace("get_config():", "get_config("))
    assert "SyntaxError" in refused(f"--config={path}")


def test_the_default_config_is_locked():
    with pytest.raises(AttributeError, match="locked"):
        default_config().train.epoch = 3


def test_the_default_folder_is_named_for_what_the_user_gave(monkeypatch):
    def name(**more):
        return default_workdir(read_config("vtab:dtd") | more)

    assert len({name(method=method) for method in METHODS}) == len(METHODS)
    assert str(plain := name()).startswith("runs/dtd-pib_routed-vit_b16_in21k-seed0-")
    assert name(**{"data.workers": 3}) == plain != name(**{"train.epochs": 3})
    monkeypatch.setitem(KEYS, "train.epochs", dataclasses.replace(KEYS["train.epochs"], default=7))
    assert name() == plain


def test_help_and_config_errors_load_no_heavy_package():
    code = (
        "import sys; from pib_jax.main import main;"
        "assert main(['--help']) == 0; assert main(['--config=folder:/no/such/folder']) == 2;"
        "assert not {'jax', 'tensorflow', 'tensorflow_datasets', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=toys.ROOT, check=True, capture_output=True)


def test_keys_lists_each_once_and_the_common_ones_first(capsys):
    assert main(["keys"]) == 0
    names = [line.split("`")[1] for line in capsys.readouterr().out.splitlines()[2:]]
    assert names[:12] == [*COMMON] and sorted(names) == sorted(KEYS | SUITE_KEYS)


def test_every_stage_of_the_study_makes_a_plan():
    arms = {}
    for stage in runpy.run_path(str(toys.ROOT / "configs" / "study.py"))["STAGES"]:
        plan = make_plan(read_config(f"study:{stage}", ["--config.suite.tasks=synthetic/count"]))
        assert plan.scored_split == ("test" if stage in ("final", "long") else "val")
        for name, arm in plan.arms.items():
            assert arms.setdefault(name, arm) == arm  # The rows know an arm by its name alone.
