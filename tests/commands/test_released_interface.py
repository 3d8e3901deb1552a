"""Every flag, call and config key of a release still works. `interface.json` lists them."""

import inspect
import json
import pkgutil
import re

import pytest
import toys

from pib_jax.commands.parser import parse
from pib_jax.config.keys import KEYS, SUITE_KEYS, check_setting
from pib_jax.main import main

FILES = sorted(toys.ROOT.glob("tests/released/*/interface.json"))


@pytest.fixture(params=FILES, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def test_flags(released, capsys):
    for command, flags in released["flags"].items():
        assert main([command, "--help"]) == 0
        shown = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
        assert {f"--{flag[2:].replace('-', '_')}" for flag in flags} <= shown, command
        assert not [flag for flag in shown if "-" in flag[2:]], command


def test_a_flag_may_have_hyphens_and_its_value_keeps_them():
    args = parse(["prepare", "--dry-run", "--copy-to=a-b", "--manual-dir", "c-d", "--", "--e-f"])
    assert args.dry_run and args.names == ["--e-f"]
    assert (str(args.copy_to), str(args.manual_dir)) == ("a-b", "c-d")
    assert vars(parse(["check", "x", "--label-column=a-b"]))["data.label_column"] == "a-b"


def test_calls_take_the_same_arguments_in_the_same_places(released):
    """In the list, * marks an argument that is given only by name."""
    for name, arguments in released["calls"].items():
        if name == "pib_jax.extend.Tuning":  # Users are handed one, and never make it.
            continue
        now = inspect.signature(pkgutil.resolve_name(name)).parameters
        placed = [argument for argument in arguments if not argument.startswith("*")]
        assert list(now)[: len(placed)] == placed, name
        known = {argument.lstrip("*") for argument in arguments}
        assert known <= now.keys(), name
        for new in (now[argument] for argument in now.keys() - known):
            assert new.default is not new.empty or new.kind in (new.VAR_KEYWORD, new.VAR_POSITIONAL)


def test_keys_keep_their_choices_or_the_changelog_says_why_not(released):
    changelog = (toys.ROOT / "docs" / "changelog.md").read_text("utf-8")
    for name, (_, choices) in released["keys"].items():
        assert name in KEYS | SUITE_KEYS or f"`{name}`" in changelog
        for choice in choices:
            assert check_setting(name, choice) in (choice, (choice,))
