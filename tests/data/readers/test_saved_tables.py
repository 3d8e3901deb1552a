"""Workbooks, annotation files and hand-made tables. Each labels six images as `RIGHT` does."""

import datetime
import json
import re
import zipfile

import openpyxl
import pytest
from data.pictures import contents, write_image

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

RIGHT = [(f"site_{'ab'[n % 2]}/{n + 8:04d}.png", ("cat", "red fox")[n // 3]) for n in range(6)]
HEADER = ("image", "label")


@pytest.fixture
def root(tmp_path):
    for path, _ in RIGHT:
        write_image(tmp_path / path)
    return tmp_path


def listed(path, **keys):
    return read_listing(str(path), reading=Reading(**keys))


def read(path, split="all", **keys):
    return contents(listed(path, **keys), split)


def workbook(path, merge=None, hidden=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == hidden else "visible"
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(path)
    return path


BOOKS = {
    "titles": {
        "a": [["Survey"], [], *([None, *row] for row in (HEADER, *RIGHT)), [None, "Sum", 6]]
    },
    "numbers": {"a": [("id", "label"), *((n + 8.0, row[1]) for n, row in enumerate(RIGHT))]},
    "no header": {"a": RIGHT},
    "notes": {"About": [["Taken", datetime.date(2024, 5, 1)]], "Empty": [], "a": [HEADER, *RIGHT]},
    "parts": {"May": [HEADER, *RIGHT[:2]], "June": [HEADER[::-1], *(r[::-1] for r in RIGHT[2:])]},
    "hidden": {"a": [HEADER, *RIGHT], "old": [HEADER, (RIGHT[0][0], "dog")], "hidden": "old"},
    "legend": {"a": [("image", "class", None, "label"), (*RIGHT[0], None, "cat"), *RIGHT[1:]]},
    "to do": {"a": [HEADER, *RIGHT], "Unlabelled": [("image", "taken"), ("new.png", "May")]},
    "merged": {"a": [HEADER, *RIGHT], "merge": "B2:B4"},
}


@pytest.mark.parametrize("name", BOOKS)
def test_a_workbook_gives_the_labels(root, name):
    book = workbook(root / "labels.xlsx", **BOOKS[name])
    (root / "~$labels.xlsx").write_bytes(b"\5alice")
    assert read(root) == read(book) == read(book.rename(root / "labels.csv")) == RIGHT


def test_an_opendocument_spreadsheet(root):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = (f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in RIGHT)
    with zipfile.ZipFile(root / "a.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<table:table table:name="a">{"".join(rows)}</table:table>')
    assert read(root) == RIGHT


@pytest.mark.parametrize(("train", "test"), [("Train", "Test"), ("Training set", "Test images")])
def test_sheets_may_be_splits(root, train, test):
    sheets = {"All": RIGHT, train: RIGHT[:4], test: RIGHT[4:]}
    book = workbook(root / "a.xlsx", **{name: [HEADER, *rows] for name, rows in sheets.items()})
    assert read(book, "train") == RIGHT[:4] and read(root, "test") == RIGHT[4:]


def test_cells_read_as_the_sheet_shows_them(root):
    values = [3.0, 0.1 + 0.2, True, datetime.date(2024, 5, 1), "007", "=1+1"]
    rows = [(path, value) for (path, _), value in zip(RIGHT, values, strict=True)]
    book = workbook(root / "a.xlsx", a=[HEADER, *rows])
    with pytest.raises(UserError, match=r"sheet 'a', row 7: the row has no label.*formula"):
        read(book)
    with zipfile.ZipFile(book) as old, zipfile.ZipFile(root / "b.xlsx", "w") as new:
        for name in old.namelist():  # A spreadsheet program saves the value too.
            new.writestr(name, re.sub(rb"</f><v ?/?>(</v>)?", b"</f><v>2</v>", old.read(name)))
    labels = [label for _, label in read(root / "b.xlsx")]
    assert labels == ["3", "0.3", "True", "2024-05-01", "007", "2"]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"a": [HEADER, (RIGHT[0][0], "#REF!")]}, "row 2: the label is missing"),
        ({"a": [HEADER, *RIGHT], "b": [HEADER, (RIGHT[0][0], "dog")]}, "'b', row 2.*'a', row 2"),
        ({"a": [("image", "Befund"), *RIGHT]}, "'image', 'Befund'.*data.label_column"),
        ({"a": []}, "is empty"),
        ({"train": [HEADER, *RIGHT[:4]], "May": [HEADER, *RIGHT[4:]]}, "'May' has no split"),
        ({"a": [HEADER, *RIGHT[:4]], "b": [("image", "Art"), *RIGHT[4:]]}, "other sheets' header"),
        ({"cat": [["image"], RIGHT[0][:1]], "fox": [["image"], RIGHT[3][:1]]}, "each sheet is a"),
    ],
)
def test_a_workbook_that_cannot_be_used_never_leaves_the_sites_as_classes(root, sheets, message):
    workbook(root / "labels.xlsx", **sheets)
    with pytest.raises(UserError, match=message):
        read(root)


def cvat(labels, mark="<tag label='{}'/>", more=""):
    images = (
        f"<image name='{path}'{more}>{''.join(map(mark.format, own))}</image>"
        for path, own in labels.items()
    )
    return f"<annotations><version>1.1</version>{''.join(images)}</annotations>"


def coco(labels):
    names = sorted({name for own in labels.values() for name in own})
    notes = [(n, names.index(name)) for n, own in enumerate(labels.values()) for name in own]
    return json.dumps(
        {
            "categories": [{"id": 5 + k, "name": name} for k, name in enumerate(names)],
            "annotations": [{"image_id": n, "category_id": 5 + k} for n, k in notes],
            "images": [{"id": n, "file_name": path[7:]} for n, path in enumerate(labels)],
        }
    )


def studio(labels):
    def task(path, own):
        results = [{"result": [{"value": {"choices": [name]}}]} for name in own]
        return {"data": {"image": path}, "annotations": results or [{"was_cancelled": True}]}

    return json.dumps([task(*pair) for pair in labels.items()])


EXPORTS = {
    "tags.xml": lambda labels: cvat(labels, "<tag label='{}'/><box label='eye'/>"),
    "shapes.xml": lambda labels: cvat(labels, "<polygon label='{}'/>"),
    "annotations/instances.json": coco,
    "studio.json": studio,
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_of_a_labelling_tool(root, name):
    labels = {path: [label, label] for path, label in RIGHT}
    (file := root / name).parent.mkdir(exist_ok=True)
    file.write_text(EXPORTS[name](labels))
    assert read(root) == RIGHT and len(read(file)) == 6

    file.write_text(EXPORTS[name](labels | {RIGHT[0][0]: []}))
    reason = f"unlabelled image(s) that {file.name} lists"
    assert read(root) == RIGHT[1:]
    assert listed(root).inventory.left_out == {reason: [str(root / RIGHT[0][0])]}

    file.write_text(EXPORTS[name](labels | {RIGHT[1][0]: ["cat", "owl"]}))
    if name == "studio.json":  # There it is two people's opinions.
        with pytest.raises(UserError, match=r"0009\.png has the label 'owl', and 'cat'"):
            read(root)
    else:
        assert listed(root).table["answer"][1] == "cat; owl"


@pytest.mark.parametrize(
    ("subsets", "splits"),
    [
        (("Train", "Test"), ("train", "test")),
        (("default", "Test"), ("train", "test")),
        (("week1", "week2"), ("all", "all")),
    ],
)
def test_cvats_subsets_are_folders_and_may_be_splits(tmp_path, subsets, splits):
    paths = [tmp_path / f"images/{subset}/0.png" for subset in subsets]
    for path in paths:
        write_image(path)
    first, second = (cvat({"0.png": ["cat"]}, more=f" subset='{subset}'") for subset in subsets)
    (tmp_path / "a.xml").write_text((first + second).replace("</annotations><annotations>", ""))
    wanted = list(zip(map(str, paths), splits, strict=True))
    assert listed(tmp_path).table[["path", "given_split"]].tolist() == wanted


def test_cvats_shapes_count_where_some_image_has_no_tag(root):
    text = cvat({path: [label] for path, label in RIGHT}).replace("tag label='c", "box label='c")
    (root / "a.xml").write_text(text)
    assert read(root) == RIGHT
    (root / "a.xml").write_text(text.replace("<box", "<tag label='blurry'/><box", 1))
    assert "blurry; cat" in listed(root).table["answer"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", "<!DOCTYPE a [<!ENTITY b 'c'>]><annotations>&b;</annotations>", "not plain"),
        ("a.xml", "<annotations><image", "not plain, valid XML"),
        ("a.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("a.json", coco({"site_a/0008.png": ["a"]}).replace('"id": 5', '"id": 6'), "COCO's form"),
        ("a.json", coco({"a" * 9: ["a"], "b" * 9: []}).replace('"id": 1', '"id": 0'), "one id"),
    ],
)
def test_a_broken_export_is_refused(root, name, text, message):
    (root / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(root / name)


def lines(form):
    return "".join(form.format(n=n + 8, path=p, label=x) + "\n" for n, (p, x) in enumerate(RIGHT))


TYPED = {
    "lost zeros": "id,label\n" + lines("{n},{label}"),
    "aligned": " image            label\n" + lines(" {path:<17}{label}"),
    "single spaces": "image label\n" + lines('{path} "{label}"'),
    "total": "path,label\n" + lines("{path},{label}") + "Total,6\n",
    "counts": "id,label\n" + lines("{n},{label}") + "\ncat,3\nred fox,3\n,6\nChecked in May 2024\n",
    "subtotals": "path,label\n" + lines("{path},{label}\nSubtotal,1"),
    "units": "path,label,weight\n,,kg\n" + lines("{path},{label},{n}"),
    "units over ids": "id,label\n,-\n" + lines("{n},{label}"),
    "class counts": "path,label\n" + lines("{path},{label}") + ",cat,3\n,red fox,3\n",
    "headings": "path,label\n" + lines("Batch {n},\n{path},{label}"),
    "comments": "path,label\n" + lines("#checked\n{path},{label}"),
    "side notes": "path,label\n" + lines("{path},{label},,blurry"),
    "other delimiter": "path,label\n" + lines("{path},{label}").replace(",r", "\tr"),
    "one cell": '"path,label"\n' + lines('"{path},""{label}"""'),
    "single quotes": "'path','label'\n" + lines("'{path}','{label}'"),
    "curly quotes": "path,label\n" + lines("{path},{label}").replace("cat", "“cat”", 2),
    "apostrophes": "id,label\n" + lines("'{n:04d},{label}"),
    "ticks": "path,cat,red fox\n"
    + lines("{path},{label}").replace("cat", "x,").replace("red fox", ",1"),
    "twice": "path,label\n" + 2 * lines("{path},{label}"),
}


@pytest.mark.parametrize("name", TYPED)
def test_a_table_as_it_was_typed(root, name):
    (root / "a.csv").write_text(TYPED[name])
    assert read(root) == RIGHT
    skips = name in (
        "total",
        "counts",
        "subtotals",
        "units",
        "units over ids",
        "class counts",
        "headings",
    )
    assert ("totals or notes" in "".join(listed(root).inventory.remarks)) == skips


def test_a_spreadsheets_unicode_text(root):
    (root / "labels.txt").write_text("path\tlabel\n" + lines("{path}\t{label}"), "utf-16")
    (root / "notes.txt").write_bytes(b"a\0\1")
    assert read(root) == RIGHT


@pytest.mark.parametrize("more", ["site_a/0008.png cat\n", "Test\n" + lines("{path},{label}")])
def test_neither_a_mistyped_row_nor_a_splits_heading_is_a_note(root, more):
    (root / "a.csv").write_text("path,label\n" + lines("{path},{label}") + more)
    with pytest.raises(UserError, match="line 8: the row has no label"):
        read(root)


def test_one_of_several_aligned_columns_is_chosen_by_its_number(root):
    (root / "a.csv").write_text(lines("{path}  0.{n:<4}  {label}"))
    with pytest.raises(UserError, match=r"'column 2', 'column 3'.*data\.label_column"):
        read(root)
    assert read(root, label_column="3") == read(root, label_column="column 3") == RIGHT
    (root / "a.csv").write_text("path  label  note\n" + lines("{path}         x"))
    with pytest.raises(UserError, match="line 2: 2 cells"):
        read(root)


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("foto,klasse\ngone.png,owl\n" + lines("{path},{label}"), "gone.png"),
        ("foto,klasse\n99,cat\n" + lines("{n},{label}"), "99"),
        ("foto,klasse\n" + lines("{n},{label}") + "99,owl\n", "99"),
    ],
)
def test_a_row_whose_image_is_missing_is_neither_header_nor_note(root, text, missing):
    (root / "a.csv").write_text(text)
    with pytest.raises(UserError, match=f"{missing}: no such file"):
        open_dataset(str(root), listing=listed(root, label_column="klasse"))


def test_a_mistake_in_the_labels_stops_the_run_whatever_the_folders_are_called(root):
    (root / "site_a").rename(root / "north")
    (root / "a.csv").write_text("id,label\n" + lines("{n},{label}") + "8,cat,tabby\n")
    with pytest.raises(UserError, match=r"line 8: 3 cells.*data\.label_column=folders"):
        read(root)
