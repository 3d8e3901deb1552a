"""Reads `--config=FILE[:ARG]` and the `--config.KEY=VALUE` flags that follow it.

`--config=FILE[:ARG]` names a bundled config, or a Python file whose `get_config` returns the
settings. `--config=RUN/config.json` repeats a stored run with all of its automatic choices.

`--config.KEY=VALUE` overrides one key. Write a tuple as `1,2`, `(1,2)` or `3`, and an empty one as
`()`. `--show_config` prints the result without training.

A key takes its default first, then the recipe's value, then the method's, and last what you set
yourself.
"""

import inspect
import os
import runpy
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from pib_jax.config.build import flatten
from pib_jax.config.keys import KEYS, SUITE_KEYS, check_setting
from pib_jax.config.presets import Settings
from pib_jax.errors import UserError, unknown_choice
from pib_jax.storage import local_path, refuse_url

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def run_file(path: Path) -> dict[str, Any]:
    """Runs a Python file that the user named, and returns its globals."""
    try:
        return runpy.run_path(os.fspath(path), run_name=f"pib_jax_file_{path.stem}")
    except UserError:
        raise
    except Exception as error:
        raise _blame(path, error) from None


def _blame(path: Path, error: Exception) -> UserError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == os.fspath(path)]
    line = lines[-1] if lines else getattr(error, "lineno", None)
    text = " ".join(str(error).replace("\\n", " ").split())
    return UserError(f"{path}{f', line {line}' if line else ''}: {type(error).__name__}: {text}")


def find_config(spec: str) -> Path:
    """The file of `FILE[:ARG]`, where FILE may be the bare name of a bundled config."""
    name = spec.partition(":")[0]
    path = local_path(name)
    if path.is_file():
        return path
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("[a-z]*.py"))}
    if path.parent.name in ("", "configs") and path.stem in bundled:
        return bundled[path.stem]
    if spec.startswith(f"{name}://"):
        refuse_url(spec, "--config")
    if path.suffix or path.parent.name:
        raise UserError(f"There is no config file {path}. Bundled: {', '.join(bundled)}.")
    raise unknown_choice("config", name, bundled)


class Command(NamedTuple):
    """The settings that a user gave, checked."""

    flags: Settings
    file: Settings = {}  # noqa: RUF012 (never changed)
    bundled: str = ""  # `NAME[:ARG]`, if the file is one of ours.

    def settings(self, stored: Mapping[str, Settings] = {}) -> Settings:
        """Our configs may change, so what a run or suite has `stored` of one takes its place."""
        file = stored.get(self.bundled, self.file)
        settings = {name: check_setting(name, value) for name, value in file.items()}
        if "data.source" in self.flags:  # It would otherwise lose to the file's list of tasks.
            settings.pop("suite.tasks", None)
        inherits = (settings | self.flags).get("train.init_from")
        if inherits and settings.get("method") == KEYS["method"].default:
            del settings["method"]  # Every file starts with it, and it would overrule that run's.
        return settings | self.flags

    def to_store(self, stored: Mapping[str, Settings] = {}) -> dict[str, Settings]:
        return ({self.bundled: self.file} if self.bundled else {}) | dict(stored)


def read_config(spec: str, overrides: Sequence[str] = ()) -> Settings:
    return read_command(spec, overrides).settings()


def read_command(spec: str, overrides: Sequence[str] = ()) -> Command:
    name, colon, argument = spec.partition(":")
    path = find_config(spec)
    get_config = run_file(path).get("get_config")
    if not callable(get_config):
        raise UserError(f"{path} defines no get_config function.")
    arguments = [argument] if colon and argument else []
    try:
        inspect.signature(get_config).bind(*arguments)
    except TypeError:
        remedy = f"takes no argument; use --config={name}" if arguments else "needs an argument"
        raise UserError(
            f"{path} {remedy}{'' if arguments else f': --config={name}:ARG'}."
        ) from None
    try:
        config = get_config(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise _blame(path, error) from None
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path}: get_config must return the config from default_config().")
    settings = {key: check_setting(key, value) for key, value in flatten(config).items()}
    ours = ":".join([path.stem, *arguments]) if path.resolve().parent == BUNDLED else ""
    return Command(parse_overrides(overrides), settings, ours)


def parse_overrides(flags: Sequence[str]) -> Settings:
    """Takes `--config.KEY=VALUE` and `--config.KEY VALUE`; a bare True/False key is True."""
    settings: Settings = {}
    rest, keys = list(flags), KEYS | SUITE_KEYS
    while rest:
        flag = rest.pop(0)
        name, equals, value = flag.removeprefix("--config.").partition("=")
        if not flag.startswith("--config."):
            key = name.lstrip("-").removeprefix("config.")
            known = next((full for full in keys if key in (full, full.rsplit(".")[-1])), "KEY")
            raise UserError(f"Unexpected argument {flag!r}. Set a key with --config.{known}=VALUE.")
        if not equals:
            if rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            elif name in keys and not isinstance(keys[name].default, bool):
                raise UserError(f"{flag} needs a value: {flag}=VALUE.")
            else:
                value = "True"
        settings[name] = check_setting(name, value)
    return settings
