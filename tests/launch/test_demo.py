"""What the README promises of `launch/run.sh`, on real weights."""

import pytest
import toys

pytestmark = pytest.mark.heavy


def train(*arguments):
    """With XLA's usual optimisation, as a user has it."""
    process = toys.launch(arguments, env={"XLA_FLAGS": ""})
    _, errors = process.communicate(timeout=1200)
    assert process.returncode == 0, errors


def test_the_demo_scores_96_and_leaves_a_page(tmp_path):
    train("--config=demo", f"--workdir={tmp_path}")
    result = toys.result(tmp_path)
    assert result["test_accuracy"] >= 96 and result["recipe"] == "tuned"
    assert f"Accuracy {result['test_accuracy']:.2f}%" in (tmp_path / "report.html").read_text(
        "utf-8"
    )


def test_the_papers_recipe_learns_at_a_high_rate_on_dinov2(tmp_path):
    """With its head at the full rate, this seed has ended between 40 and 75%."""
    settings = {"data.source": "demo/digits", "recipe": "paper", "seed": 1, "data.augment": "none"}
    settings |= {"model.backbone": "dinov2_s14", "data.image_size": 56, "train.feature_bank": 0}
    settings |= {"train.epochs": 4, "train.batch_size": 32, "train.learning_rate": 0.01}
    train(*toys.flags(settings, tmp_path))
    assert toys.result(tmp_path)["val_accuracy"] >= 94
