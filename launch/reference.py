"""Writes docs/reference/ from the code: its parsers, tables, signatures and docstrings.

python launch/reference.py [FOLDER]

A module's first paragraph is for those who change it. The rest of its docstring is for users.
"""

import argparse
import inspect
import pkgutil
import re
import runpy
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pib_jax
from pib_jax import config, extend, losses
from pib_jax.commands import keys, parser
from pib_jax.config.keys import COMMON, KEYS, SUITE_KEYS
from pib_jax.config.presets import METHODS, RECIPES, TRAINS
from pib_jax.data.benchmarks import download, tasks
from pib_jax.data.readers.archives import LAYOUTS
from pib_jax.export.request import EXPORT_FORMAT
from pib_jax.models.published import BACKBONES
from pib_jax.speed.cases import SPEED_FORMAT
from pib_jax.store import images, migrations, result, thresholds
from pib_jax.store.headline import Headline

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "<!-- launch/reference.py writes this page from the code. Edit the code, and run that. -->"

Parts = Iterator[str]


def markdown(docstring: str) -> str:
    """Joins wrapped lines, and turns `Args:` into a list."""
    paragraphs = []
    for part in re.split(r"\n\n(?![^`]*\n```(?:\n|$))", docstring):
        if part.startswith("Args:"):
            part = re.sub(r"^ {4}(\w+):", r"- `\1`:", part.removeprefix("Args:\n"), flags=re.M)
        paragraphs.append(part if part.startswith("```") else re.sub(r"\n(?!- ) *", " ", part))
    return "\n\n".join(paragraphs)


def about(name: str) -> str:
    """What a module or class of pib_jax says to users."""
    docstring = inspect.getdoc(pkgutil.resolve_name(f"pib_jax.{name}")) or ""
    return markdown(docstring.split("\n\n", 1)[1])


def table(header: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [titles := header.split(", "), ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def sections(titles: dict[str, str]) -> Parts:
    """Each title, and what the modules that are named beside it say."""
    for title, names in titles.items():
        yield f"## {title}"
        yield from map(about, names.split())


def flag(command: argparse.ArgumentParser, action: argparse.Action) -> tuple[str, str]:
    assert action.help, f"{command.prog} has no help for {action.dest}."
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    name = "=".join(filter(None, [*action.option_strings[-1:], value]))
    text = action.help % vars(action)
    text = re.sub(r"(?<![`\w])(--[\w.=]*\w|'[^']*[\\=][^']*')", r"`\1`", text[0].upper() + text[1:])
    choices = ", ".join(f"`{choice}`" for choice in action.choices or ())
    return f"`{name}`", text + f". One of {choices}" * bool(choices)


def commands() -> Parts:
    yield from ("# Commands", about("commands.parser"))
    yield "Every command takes `--help`, and `--extension=FILE` for [your own code](extend.md)."
    (chooser,) = (one for one in parser.build()._actions if isinstance(one.choices, dict))
    assert isinstance(chooser.choices, dict)
    for name, command in chooser.choices.items():
        shown = [one for one in command._actions if one.help != argparse.SUPPRESS]
        shown = [one for one in shown if one.dest not in ("help", "extension")]
        first, *rest = markdown(command.description.strip()).split("\n\n")
        yield from (f"## pib {name}", first)
        yield table("Argument, Meaning", (flag(command, one) for one in shown))
        yield from rest


def config_keys() -> Parts:
    yield from ("# Config keys", about("config.files"), "## The common keys")
    yield (
        "Most users need only these. The defaults on this page are the `paper` recipe's. "
        "`--config=folder:PATH` uses [the `tuned` recipe](models.md#what-tuned-sets) instead."
    )
    yield keys.table(COMMON)
    rest = [name for name in KEYS | SUITE_KEYS if name not in COMMON]
    yield from ("## Recipe", keys.table(name for name in rest if "." not in name))
    for title in ("Data", "Model", "PEFT", "Loss", "Train", "Suite"):
        yield f"## {title}"
        yield keys.table(name for name in rest if name.startswith(f"{title.lower()}."))
    yield from sections(
        {"Settings by task": "suite.by_task", "Reusing runs": "suite.reuse", "Slurm": "suite.slurm"}
    )
    yield "## What a resumed run may change"
    yield ", ".join(f"`{name}`" for name, key in KEYS.items() if key.free and name != "auto") + "."
    yield "## Bundled configs"
    files = sorted((ROOT / "configs").glob("*.py"))
    texts = (" ".join(runpy.run_path(str(file))["__doc__"].split()) for file in files)
    yield table("Config, For", ((f"`{f.stem}`", t) for f, t in zip(files, texts, strict=True)))


def models() -> Parts:
    methods, recipes = about("config.presets").split("A recipe is")
    yield from ("# Methods, recipes and backbones", "## Methods")
    yield table("`method`, Trains", ((f"`{name}`", TRAINS[name]) for name in METHODS))
    yield from (methods.strip(), "## Recipes", f"A recipe is{recipes}", "### What tuned sets")
    tuned = dict(RECIPES["tuned"][""])
    auto = tuned.pop("auto")
    values = {k: ",".join(v) if isinstance(v, tuple) else v for k, v in tuned.items()}
    yield table("Key, Value", ((f"`{k}`", f"`{v}`") for k, v in values.items() if k not in auto))
    yield f"It chooses these unless you set them: {', '.join(f'`{name}`' for name in auto)}."
    yield "## Backbones"
    rows = (
        (f"`{name}`", f"`{one.hub.partition('@')[0] or Path(one.official).name}`", one.licence)
        for name, one in BACKBONES.items()
    )
    yield table("Short name, Weights, Licence", rows)
    yield from map(about, ("models.weights.locate", "models.weights.families"))
    yield from sections({"Checkpoint files": "models.weights.convert"})


def benchmarks() -> Parts:
    yield from ("# Benchmarks", about("data.benchmarks.local"))
    yield from sections({"VTAB-1k": "data.benchmarks.tasks:VtabTask"})
    yield table(
        "Task, Group, TFDS builder, Classes, Test images",
        (
            (f"`{name}`", one.group, f"`{one.builder}`", one.num_classes, f"{one.test_size:,}")
            for name, one in tasks.VTAB.items()
        ),
    )
    yield from sections({"FGVC and HTA": "data.benchmarks.tasks:FullTask"})
    cuts = {None: "Official", "per_class": "10% of each class", "tail": "The last 20%"}
    cuts["shuffled"] = "The last 20% of a shuffle"
    yield table(
        "Task, In, Folder, Holds, TFDS builder, Validation set",
        (
            (
                f"`{name}`",
                ", ".join(b.upper() for b in ("fgvc", "hta") if f"{b}/{name}" in tasks.TASKS),
                f"`{LAYOUTS[name].folders.split()[0]}`",
                LAYOUTS[name].contents,
                f"`{one.builder}`" if one.builder else "None",
                cuts[one.carve],
            )
            for name, one in tasks.FULL.items()
        ),
    )
    yield "## Files to fetch by hand"
    folder = "`ROOT/downloads/manual`"
    steps = {name: one[0].format(folder=folder) for name, one in download.MANUAL.items()}
    yield "\n".join(f"- `{name}`: {text.replace('*', '&#42;')}" for name, text in steps.items())


def inputs() -> Parts:
    yield from ("# Input formats", about("data.catalog"))
    yield from sections(
        {
            "Class folders": "data.readers.folders",
            "Tables": "data.readers.columns data.readers.tables",
            "Rows of a table": "data.readers.table_rows",
            "Layouts of other tools": "data.readers.folder_tables",
            "Several labels": "data.readers.label_sets",
            "Numbers": "data.readers.numbers",
            "List files": "data.readers.lists",
            "Boxes and masks": "data.regions",
            "Images": "data.images",
            "What is left out": "data.readers.inventory",
            "Groups and copies": "data.checks.subjects data.checks.near_copies",
            "Splits and folds": "data.cross_validation",
        }
    )


def fields(*records: Any) -> str:
    """Of TypedDicts, each with the comment on its line."""
    source = "".join(map(inspect.getsource, records))
    notes = dict(re.findall(r"^    (\w+): .*?  # (.*)", source, re.M))
    names = records[-1].__annotations__
    return table("Field, Holds", ((f"`{name}`", notes[name]) for name in names))


def files() -> Parts:
    yield "# Output files"
    yield from sections({"A run": "store.run_folder"})
    yield from ("## result.json", "Accuracies are in percent, and null without their split.")
    yield from (fields(result.Inputs, result.Result), "`headline` has:", fields(Headline))
    yield from sections(
        {
            "images.parquet": "store.images",
            "A checkpoint": "store.checkpoints",
            "An export": "export.bundle export.fold",
            "A suite": "suite.report",
            "A diagnosis": "analysis.report",
            "Files that you edit": "outputs",
        }
    )
    yield "## Format versions"
    yield "Each file stores its `format_version`. Files of every earlier release open as they are."
    versions = {
        "A run's JSON and safetensors files": migrations.RUN_FORMAT,
        "Checkpoints": migrations.CHECKPOINT_FORMAT,
        "`images.parquet`": images.FORMAT_VERSION,
        "`features.npz`": thresholds.BANK_FORMAT,
        "`suite.json`": migrations.SUITE_FORMAT,
        "`model.json`": EXPORT_FORMAT,
        "The JSON of `pib speed`": SPEED_FORMAT,
    }
    yield table("File, Version", versions.items())


def entry(name: str, call: Any) -> Parts:
    """A function, class or property: its signature without the annotations, and its docstring."""
    yield f"### {name}"
    if not isinstance(call, property):
        shown = []
        for one in inspect.signature(call).parameters.values():
            if callable(one.default) and one.default is not one.empty:  # Its text has an address.
                one = one.replace(default=argparse.Namespace)
            shown += [one.replace(annotation=one.empty)] * (one.name != "self")
        signature = str(inspect.Signature(shown)).replace(repr(argparse.Namespace), "...")
        yield f"`{name}{signature}`"
    docstring = inspect.getdoc(call)
    assert docstring, f"{name} has no docstring."
    yield markdown(docstring)


def python() -> Parts:
    yield from ("# Python API", about("api"), "## Training and loading")
    for name in ("fit", "load", "pretrained"):
        yield from entry(name, getattr(pib_jax, name))
    yield "## The model"
    for name, member in vars(pib_jax.Model).items():
        if not name.startswith("_"):
            yield from entry(f"Model.{name}", member)
    yield from sections({"Images": "data.given", "scikit-learn": "estimator"})
    yield from entry("Classifier", pib_jax.Classifier)
    yield from entry("Regressor", pib_jax.Regressor)
    yield from entry("Regressor.predict_interval", pib_jax.Regressor.predict_interval)
    yield from ("## The objective", losses.__doc__)
    yield from entry("losses.Coefficients.create", losses.Coefficients.create)
    for name in losses.__all__:
        if name.islower():
            yield from entry(f"losses.{name}", getattr(losses, name))
    yield "## Config files"
    for name in config.__all__:
        yield from entry(f"config.{name}", getattr(config, name))


def extensions() -> Parts:
    yield from ("# Extension API", about("extend"), "## Calls")
    for name in filter(str.islower, extend.__all__):
        yield from entry(f"extend.{name}", getattr(extend, name))


PAGES = {
    "commands": commands,
    "keys": config_keys,
    "models": models,
    "inputs": inputs,
    "benchmarks": benchmarks,
    "files": files,
    "python": python,
    "extend": extensions,
}


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, parts in PAGES.items():
        title, *rest = parts()
        (folder / f"{name}.md").write_text("\n\n".join([title, NOTICE, *rest]) + "\n", "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs" / "reference")
