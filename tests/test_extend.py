"""The extension file in docs/extending.md, run as it stands there."""

import dataclasses
import json
import re

import pytest
import toys

from pib_jax import extend
from pib_jax.errors import UserError
from pib_jax.main import main
from pib_jax.models.backbone import load_backbone


def test_the_documented_file_trains_resumes_and_evaluates(toy_settings, tmp_path):
    page = (toys.ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    (file := tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    settings = {"method": "gain_spread", "model.backbone": "random_vit", "peft.gain.limit": 0.25}
    run = tmp_path / "run"
    command = [*toys.flags(toy_settings | settings, run), f"--extension={file}"]
    assert main(command) == 0
    rows, first = toys.history(run), toys.result(run)
    assert len(rows[0]["token_spread"]) == 2 and rows[-1]["regulariser_loss"] > 0
    assert first["parameters_by_partition"]["peft"] == 2 * 2 * 32
    assert json.loads((run / "config.json").read_text())["peft"]["gain"] == {"limit": 0.25}

    (run / "result.json").unlink()
    toys.finish(toys.launch(command))
    assert toys.result(run)["resumed_from_step"] == 9
    assert toys.result(run)["test_accuracy"] == first["test_accuracy"]
    _, errors = toys.finish(toys.launch(["evaluate", run]), status=2)
    assert "--extension=FILE" in errors


def test_the_documented_loss_example_runs():
    page = (toys.ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[1], scope)
    assert scope["result"].total > scope["result"].task > 0


def test_mistakes_in_an_extension(tmp_path, refused):
    @dataclasses.dataclass(frozen=True)
    class Misplaced:
        sites = ("fc3",)

    with pytest.raises(UserError, match="Unknown site 'fc3'"):
        extend.add_peft("misplaced", Misplaced)
    with pytest.raises(UserError, match="built in"):
        extend.add_backbone("mae_b16", lambda: load_backbone("x"))
    (tmp_path / "broken.py").write_text("\nimport no_such_package\n")
    assert "broken.py, line 2" in refused("keys", f"--extension={tmp_path / 'broken.py'}")
    assert "no extension file" in refused("keys", f"--extension={tmp_path / 'absent.py'}")
