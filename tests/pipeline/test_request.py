"""Which commands a stored run or suite takes for its own, whatever is damaged or edited since."""

import dataclasses
import shutil

import pyarrow.parquet as pq
import pytest
import toys

from pib_jax import UserError, extend
from pib_jax.config.files import Command
from pib_jax.config.keys import KEYS
from pib_jax.config.presets import METHODS
from pib_jax.main import main
from pib_jax.pipeline import facts
from pib_jax.pipeline.request import open_request, run_config
from pib_jax.store.run_folder import RunFolder


@pytest.fixture
def reopened(toy_settings, own_run):
    """The finished run's request, with these keys changed, and those of None left out."""

    def reopen(changes):
        given = RunFolder(own_run).inputs()["given"] | changes
        return open_request(Command({k: v for k, v in given.items() if v is not None}), own_run)

    return reopen


def change_default(monkeypatch, name, value):
    monkeypatch.setitem(KEYS, name, dataclasses.replace(KEYS[name], default=value))


def test_a_key_may_be_spelt_out_or_left_out_while_its_value_stays(reopened, monkeypatch):
    change_default(monkeypatch, "train.weight_decay", 0.5)
    for changes in ({}, {"train.weight_decay": 1e-4}, {"seed": None}, {"auto": ()}):
        request = reopened(changes)
        assert request.config.train.weight_decay == 1e-4 and not request.moved
    assert reopened({"train.devices": None}).config.train.devices == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epochs": None}, r"train.epochs \(3 there, 100 now\)"),
        ({"train.epochs": None, "auto": "train.epochs"}, r"train.epochs \(3 there, 'auto' now\)"),
        ({"train.weight_decay": 0.5}, r"train.weight_decay \(0.0001 there, 0.5 now\)"),
        ({"recipe": "tuned"}, r"recipe \('paper' there, 'tuned' now\)"),
    ],
)
def test_another_value_is_refused_by_name(reopened, changes, message):
    with pytest.raises(UserError, match=message):
        reopened(changes)


def test_an_edited_method_of_the_users_makes_another_run(toy_settings, tmp_path, refused):
    command = toys.flags(toy_settings | {"method": "mine"}, tmp_path)
    extend.add_method("mine", {"loss.strength": 0.5})
    assert main(command) == 0
    extend.add_method("mine", {"loss.strength": 0.25})
    assert "loss.strength (0.5 there, 0.25 now)" in refused(*command)


def test_a_finished_run_is_found_when_its_data_is_gone(
    toy_settings, own_data, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    command = toys.flags(toy_settings | {"data.source": "data"})
    assert main(command) == 0
    summary = capsys.readouterr().out
    shutil.rmtree(own_data)
    assert main(command) == 0
    shown, warned = capsys.readouterr()
    assert shown == summary and "is not here" in warned


def test_an_edited_table_of_images_is_refused(own_run, refused):
    table = pq.read_table(own_run / "images.parquet")
    pq.write_table(table.slice(1), own_run / "images.parquet")
    assert "images.parquet is damaged or edited" in refused("evaluate", own_run)


def test_a_suite_grows_under_the_defaults_that_it_began_with(toy_settings, tmp_path, monkeypatch):
    suite = toy_settings | {"suite.methods": "pib_routed"}
    assert main(["suite", *toys.flags(suite | {"suite.seeds": 0}, tmp_path)]) == 0
    change_default(monkeypatch, "train.weight_decay", 0.5)
    monkeypatch.setitem(METHODS, "pib_routed", {"loss.strength": 3.0})
    assert main(["suite", *toys.flags(suite | {"suite.seeds": "0,1"}, tmp_path)]) == 0
    toys.assert_same_but_for_the_seed(*tmp_path.glob("runs/*/*/final-*"))


def test_each_rate_of_a_search_limits_its_own_head(toy_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(facts._Survey, "feature_size", lambda *_: 1140)
    suite = {k: v for k, v in toy_settings.items() if "rate" not in k} | {"suite.seeds": 0}
    suite |= {"suite.methods": "pib_routed", "suite.learning_rates": "0.001,0.01,0.02"}
    assert main(["suite", *toys.flags(suite, tmp_path)]) == 0
    runs = [RunFolder(path).settings() for path in tmp_path.glob("runs/*/*/*-seed*")]
    rates = [run["train.learning_rate"] * run["train.rate_scale.head"] for run in runs]
    assert rates == pytest.approx([0.001] * 4)


@pytest.mark.parametrize(
    ("minutes", "said"), [(0.2, "1 minute."), (9.6, "10 minutes"), (150, "2.5 h")]
)
def test_the_expected_time_is_said(caplog, minutes, said):
    caplog.set_level("INFO", "pib_jax")
    facts._announce_time(run_config({"data.source": "demo/digits"}), minutes)
    assert said in caplog.text
