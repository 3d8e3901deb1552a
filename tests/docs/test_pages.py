"""What the manual's pages say of the code, and of each other."""

import ast
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import toys
from docs.manual import DOCS, GUIDES, PAGES
from scipy import stats

from pib_jax.commands.parser import build
from pib_jax.config.keys import KEYS, SUITE_KEYS

SOURCES = sorted((toys.ROOT / "pib_jax").rglob("*.py"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def prose(page):
    return re.sub(r"```.*?```|`[^`]*`|\]\([^)]*\)", "", page.read_text("utf-8"), flags=re.S)


def test_the_guides_stay_short():
    assert sum(len(page.read_text("utf-8").split()) for page in GUIDES) <= 18_000


@each_page
def test_no_private_words(page):
    private = r"\b(editions?|levers?|panels?|peers?|dear(?:er|est)?|contenders?|kin|rungs?)\b"
    assert not re.findall(private, prose(page), re.I)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        assert (path := page.parent / (target or page.name)).exists(), target  # noqa: RUF018
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_every_page_and_picture_is_reached():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    menu = (toys.ROOT / "launch/site/zensical.toml").read_text()
    assert all(f'"{page.relative_to(DOCS).as_posix()}"' in menu for page in PAGES[1:])
    assert all(f"figures/{picture.name})" in text for picture in (DOCS / "figures").iterdir())


def test_the_keys_flags_and_files_in_the_guides_exist():
    text = "".join(page.read_text("utf-8") for page in GUIDES)
    named = set(re.findall(r"(?:`|--config\.)((?:data|model|train|loss|suite)\.[\w.]+)", text))
    assert named - {*KEYS, *SUITE_KEYS} <= {"model.json", "train.minute"}  # A typo, on purpose.
    (commands,) = (one.choices for one in build()._actions if isinstance(one.choices, dict))
    flags = {flag for command in commands.values() for flag in command._option_string_actions}
    others = {"--preload", "--check", "--quick", "--xla_gpu_enable_triton_gemm"}
    assert set(re.findall(r"`(--[\w-]+)", text)) - flags <= others
    paths = set(
        re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|sh))?)`", (DOCS / "contributing.md").read_text())
    )
    tops = toys.ROOT, toys.ROOT / "pib_jax"
    assert len(paths) > 20 and not [p for p in paths if not any((t / p).exists() for t in tops)]


def test_the_source_cites_pages_that_exist():
    files = [*SOURCES, *toys.ROOT.glob("launch/**/*.[ps][yh]"), *toys.ROOT.glob("configs/*.py")]
    cited = {one for file in files for one in re.findall(r"docs/[\w/]+\.md", file.read_text())}
    assert cited and all((toys.ROOT / page).exists() for page in cited)


def test_troubleshooting_quotes_real_messages():
    nodes = (node for file in SOURCES for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    said = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = re.findall(r"^\| `(.*?)` \|", (DOCS / "troubleshooting.md").read_text(), re.M)
    parts = [part for quote in quotes for part in quote.split(" ... ")]
    assert len(quotes) > 20 and not [part for part in parts if part not in said]


def test_the_reference_is_what_the_code_gives(tmp_path):
    subprocess.run([sys.executable, toys.ROOT / "launch/reference.py", tmp_path], check=True)
    written, kept = (
        {page.name: page.read_text("utf-8") for page in folder.iterdir()}
        for folder in (tmp_path, DOCS / "reference")
    )
    assert written == kept, "Run launch/docs.sh."


def test_the_tables_of_results_are_those_of_the_measured_rows():
    tool = runpy.run_path(str(toys.ROOT / "launch/benchmarks/write_results.py"))
    for page in (path.read_text("utf-8") for path in tool["PAGES"]):
        assert "<!-- end -->" in page and tool["fill"](page) == page
    vpt, routed = (
        [float(row["accuracy"]) for row in tool["read"]("study", task="eurosat", arm=arm)]
        for arm in ("vpt", "routed")
    )
    low, high = stats.ttest_rel(routed, vpt).confidence_interval()
    cell = f"{np.mean(routed) - np.mean(vpt):+.1f} ({low:+.1f} to {high:+.1f})"
    assert cell.replace("-", "−") in page and tool["plot_speed"]().startswith(b"\x89PNG")
