"""Sets, numbers and grades, as tables hold them."""

import csv
import json

import numpy as np
import pytest
from data.pictures import write_classes, write_image

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.readers import forms
from pib_jax.data.readers.arrays import read_arrays
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError
from pib_jax.targets import Regression, kind_of

SETS = [(), ("rust",), ("scab", "rust"), ("scab",), ("mite", "rust", "scab"), ("mite",)] * 2
NAMES = ("mite", "rust", "scab")
MARKS = np.array([[name in one for name in NAMES] for one in SETS], float)
GRAMS = [950.5, 1200.25, 3.0, 47.0, 180.5, 2500.0, 61.5, 72.5, 830.0, 19.0, 0.5, 400.0]


@pytest.fixture
def write(tmp_path):
    def run(header, rows, name="a.csv"):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as file:
            lines = [[f"images/{n}.png", *row] for n, row in enumerate(rows)]
            csv.writer(file).writerows([["path", *header], *lines])
        for number in range(len(lines)):
            write_image(tmp_path / f"images/{number}.png")
        return tmp_path / name

    return run


def read(path, **keys):
    return read_listing(str(path), reading=Reading(**keys))


def truths(listing):
    target = kind_of(listing)(listing.names)
    return target.truths(listing.source(listing.table))


@pytest.mark.parametrize(
    "cell",
    [
        ";".join,
        "; ".join,
        "|".join,
        ", ".join,
        lambda names: str(list(names)),
        lambda names: json.dumps(names),
        lambda names: str(np.array(names)),
        lambda names: f"[{', '.join(names)}]",
        lambda names: ";".join(names[::-1]) + ";" if names else "none",
        lambda names: ";".join(name.title() if len(names) > 2 else name for name in names),
    ],
)
def test_lists_in_a_cell(write, cell):
    listing = read(write(["labels"], [[cell(one)] for one in SETS]))
    assert tuple(map(str.lower, listing.names)) == NAMES
    np.testing.assert_array_equal(truths(listing), MARKS)


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        ("1", "0"),
        ("1.0", "0.0"),
        ("TRUE", "FALSE"),
        ("yes", "no"),
        ("Y", "N"),
        ("x", ""),
        ("1", ""),
        ("1", "-1"),
        ("✓", "-"),
    ],
)
def test_a_column_for_each_label(write, yes, no):
    path = write(NAMES, [[yes if mark else no for mark in row] for row in MARKS])
    for source in (path, path.parent):
        np.testing.assert_array_equal(truths(read(source)), MARKS)


@pytest.mark.parametrize("gap", ["", "?", "NA", "nan", "-1", "unknown"])
def test_an_unknown_cell_is_no_zero(write, gap):
    rows, expected = MARKS.astype(int).astype(object), MARKS.copy()
    rows[2, 1] = rows[3] = gap
    expected[2, 1] = np.nan
    listing = read(write(NAMES, rows))
    np.testing.assert_array_equal(truths(listing), np.delete(expected, 3, axis=0))
    assert "1 have unknown ones" in forms.describe(listing) and len(listing.inventory.left_out) == 1


def test_cocos_categories_are_labels_and_an_empty_image_has_none(write):
    folder = write(["x"], SETS).parent
    notes = [
        {"image_id": n, "category_id": NAMES.index(k)}
        for n, one in enumerate(SETS)
        for k in one * 2
    ]
    coco = {
        "images": [{"id": n, "file_name": f"images/{n}.png"} for n in range(12)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
    }
    (folder / "coco.json").write_text(json.dumps(coco | {"annotations": notes}))
    np.testing.assert_array_equal(truths(read(folder / "coco.json")), MARKS)


def test_a_row_for_each_label(write):
    path = write(["x"], SETS)
    rows = [f"images/{n}.png,{name}\n" for n, one in enumerate(SETS) for name in one or [""]]
    path.write_text("path,label\n" + "".join(rows))
    np.testing.assert_array_equal(truths(read(path)), MARKS)


def test_marks_beside_other_columns_need_the_users_word(write):
    path = write([*NAMES, "site"], [[*row, f"north {n}"] for n, row in enumerate(MARKS)])
    with pytest.raises(UserError, match="target=multilabel"):
        read(path)
    np.testing.assert_array_equal(truths(read(path, form="set")), MARKS)
    np.testing.assert_array_equal(truths(read(path, label_column="scab, mite")), MARKS[:, [2, 0]])


def test_class_folders_are_not_overruled_by_a_table_of_other_things(tmp_path):
    write_classes(tmp_path, {"cat": 6, "dog": 6})
    rows = (
        f"{name}/{n}.png,{n * 1.5 + len(name) + ord(name[0])}\n"
        for name in ("cat", "dog")
        for n in range(6)
    )
    (tmp_path / "meta.csv").write_text("path,exposure\n" + "".join(rows))
    assert read(tmp_path).names == ("cat", "dog") and read(tmp_path / "meta.csv").names == (
        "exposure",
    )


def test_withheld_test_labels_are_not_empty_sets(write):
    rows = [[";".join(one), "train"] for one in SETS] + [["", "test"]] * 3
    assert set(read(write(["labels", "split"], rows)).table["given_split"]) == {"train"}


@pytest.mark.parametrize(
    "classes",
    [
        [f"{rank} of {suit}" for rank in "23456789" for suit in ("clubs", "hearts", "spades")],
        ["Coupe, 2012", "Sedan, 2012", "Coupe, 2007", "Sedan, 2007"],
        ["crane", "crane, bird", "tench, Tinca tinca", "goldfish", "hen"],
        [str(n) for n in range(20)],
        ["0.0", "0.33", "0.67", "1.0"],
        [f"{n}{letter}" for n in range(1, 5) for letter in "abcd"],
    ],
)
def test_classes_that_resemble_lists_or_numbers_stay_classes(write, classes):
    listing = read(write(["label"], [[name] for name in classes * 2]))
    assert len(listing.classes) == len(classes) and not listing.outputs


@pytest.mark.parametrize(
    "written",
    [
        str,
        "{:,.2f}".format,
        lambda value: f"{value:.2f}".replace(".", ","),
        lambda value: f"{value:,.2f}".translate({44: ".", 46: ","}),
        lambda value: f"{value:,.2f}".replace(",", "\u202f"),
        "{:.6E}".format,
        "{:g} g".format,
        "${:,.2f}".format,
        "{:g}%".format,
    ],
)
def test_numbers_as_people_write_them(write, written):
    listing = read(write(["grams"], [[written(value)] for value in GRAMS]))
    unit = written(1.0).strip("0123456789.,E+ ")
    assert (
        listing.names == ("grams" + f" ({unit})" * bool(unit),)
        and truths(listing).tolist() == GRAMS
    )


def test_negative_numbers(write):
    rows = [[f"{-value:g}".replace("-", "\u2212" if value > 100 else "-")] for value in GRAMS]
    assert truths(read(write(["label"], rows))).tolist() == [-value for value in GRAMS]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*map(str, GRAMS), "about 50"], "line 14: the label 'about 50' is not a number"),
        ([*map(str, GRAMS), "12,5"], "line 14.*thousands or decimals"),
        ([*(f"{value} g" for value in GRAMS), "1.2 kg"], "another unit"),
        ([*map(str, GRAMS), ""], "line 14: the row has no label"),
        ([*map(str, GRAMS), "1e30"], "beyond"),
        ([*map(str, range(901, 912)), "1,250"], "thousands or decimals"),
        ([*map(str, range(901, 912)), "1.250"], "thousands or decimals"),
    ],
)
def test_a_doubtful_number_is_refused(write, cells, message):
    with pytest.raises(UserError, match=message):
        read(write(["grams"], [[cell] for cell in cells]))


@pytest.mark.parametrize(
    ("header", "values", "form", "said"),
    [
        ("severity", [0, 1, 2, 3] * 4, "class", "data.target=ordinal; for counts"),
        ("seeds", [*range(16)], "number", "set data.target=classification"),
        ("species_id", [*range(16)], "class", "data.target=regression"),
        ("label", [*range(0, 160, 10)], "number", "set data.target=classification"),
    ],
)
def test_it_says_how_it_read_whole_numbers(write, header, values, form, said):
    listing = read(path := write([header], [[value] for value in values]))
    assert listing.form == form and said in forms.describe(listing)
    assert truths(read(path, form="number")).tolist() == values
    assert len(read(path, form="class").classes) == len(set(values))


def test_grades_go_by_their_numbers_or_by_the_key(write):
    path = write(["label"], [[name] for name in ("stage 10", "stage 2", "-1 clean") * 2])
    assert read(path, form="grade").classes == ("-1 clean", "stage 2", "stage 10")
    path = write(["label"], [[name] for name in ("high", "Low", "medium") * 2])
    assert truths(read(path, grades=("low", "medium", "high"))).tolist() == [2, 0, 1] * 2
    for keys, message in (
        ({"form": "grade"}, "data.grades=low,medium,high"),
        ({"grades": ("low", "high")}, "lacks one.*'medium'"),
        ({"grades": ("low", "low")}, "twice"),
        ({"grades": ("low",), "form": "class"}, "needs data.target=ordinal"),
    ):
        with pytest.raises(UserError, match=message):
            read(path, **keys)


@pytest.mark.parametrize("column", ["group", "subject"])
def test_splits_keep_each_range_in_proportion_and_each_piece_whole(write, column):
    rows = [[1.1 ** (n // 3) + 0.5, f"piece {n // 3}"] for n in range(150)]
    dataset = open_dataset(str(write(["grams", column], rows)), val_fraction=0.2, test_fraction=0.2)
    values = [set(dataset.answers(dataset.rows[split])) for split in ("train", "val", "test")]
    assert sum(map(len, values)) == 50
    assert [*forms.counts(dataset, "test").values()] == [6] * 5


def test_splits_give_each_one_a_rare_label(write):
    rows = [[n % 2, n % 3 == 0, n % 20 == 1] for n in range(100)]
    dataset = open_dataset(str(write(NAMES, np.int32(rows))), val_fraction=0.2, test_fraction=0.2)
    assert [forms.counts(dataset, split)["scab"] for split in ("train", "val", "test")] == [3, 1, 1]


def test_other_data_may_lack_a_label_but_not_add_one(write):
    path = write(["Scab", "rust"], MARKS[:, [2, 1]])
    dataset = open_dataset(str(path), classes=NAMES)
    np.testing.assert_array_equal(truths(dataset), np.c_[np.full(12, np.nan), MARKS[:, 1:]])
    with pytest.raises(UserError, match="a label that the model lacks"):
        open_dataset(str(path), classes=("mite", "rust"))


def test_a_label_that_no_list_names_is_absent(write):
    for lists in ([("rust",), (), ("rust", "scab")] * 4, [()] * 12):
        path = write(["label"], [["; ".join(one) or "(none)"] for one in lists])
        dataset = open_dataset(
            str(path), classes=NAMES, listing=read(path, form="set", optional=True)
        )
        assert truths(dataset).tolist() == [[name in one for name in NAMES] for one in lists]


@pytest.mark.parametrize(
    ("values", "written"),
    [
        (np.arange(10, 90, 3) / 10, lambda value: f"{value:g}".replace(".", ",")),
        (np.arange(10, 90, 3) / 10, lambda value: f"{value:.1f}".replace(".", ",")),
        (np.arange(500, 9000, 250) + 0.5, "{:,}".format),
    ],
)
def test_a_comma_in_a_number_makes_no_list(write, values, written):
    assert truths(read(write(["label"], [[written(one)] for one in values]))).tolist() == [*values]


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["0", "1", "2", "0,1", "0,1,2"], ("0", "1", "2")),
        (["a1", "b1", "c1", "d1", "e1", "a1; b1"], ("a1", "b1", "c1", "d1", "e1")),
    ],
)
def test_few_lists_among_single_labels(write, cells, names):
    assert read(write(["label"], [[cell] for cell in cells * 2])).outputs == names


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["0", "1", "2", "0,1", "1,2"], "could be a number, or two labels"),
        (["[0, 1, 0]", "[1, 1, 0]"], "line 2.*a column of its own"),
        (["[0 1 0]", "[1 1 0]"], "line 2.*a column of its own"),
        (["rust", "scab", "rust; scab", "?"], "line 5.*what is unknown"),
        (["rust", "scab", "rust; scab", "rust, scab"], "line 5.*another mark"),
    ],
)
def test_a_doubtful_list_is_refused(write, cells, message):
    with pytest.raises(UserError, match=message):
        read(write(["label"], [[cell] for cell in cells * 2]))


def test_repeated_rows_that_add_no_label_are_refused(write):
    path = write(["x"], SETS)
    melted = (f"images/{n}.png,{k},{int(k in one)}\n" for n, one in enumerate(SETS) for k in NAMES)
    path.write_text("path,label,seen\n" + "".join(melted))
    with pytest.raises(UserError, match="'seen' seems to say which labels an image lacks"):
        read(path)
    path.write_text("path,score\n" + "".join(f"images/{n // 2}.png,{n}.5\n" for n in range(24)))
    with pytest.raises(UserError, match="Give each image one label"):
        read(path)


def test_no_column_of_marks_is_lost(write):
    rows = np.int32(MARKS)
    assert read(write(["blur", "fold", "tear"], rows)).names == ("blur", "fold", "tear")
    assert read(write(["target", "car", "dog"], rows), form="set").names == ("target", "car", "dog")
    assert read(write([*NAMES, "spare"], [[*row, ""] for row in rows])).names == NAMES
    rare = ["x", "x", "x?"] + [""] * 9
    with pytest.raises(UserError, match=r"line 4: 'rare' is 'x\?'"):
        read(write([*NAMES, "rare"], zip(*rows.T, rare, strict=True)))


@pytest.mark.parametrize(
    ("grades", "ordered"),
    [
        ([".25", ".5", "1"], True),
        (["\u22122", "\u22121", "0", "3"], True),
        (["0 none", "1 mild", "2 severe"], True),
        (["1 week", "3 weeks", "12 weeks"], True),
        (["3 months", "1 year", "2 years", "6 months"], False),
        (["0-500", "500-1,000", "1,000-5,000"], False),
        (["0", "3/8", "1/2"], False),
    ],
)
def test_grades_are_in_order_or_refused(write, grades, ordered):
    path = write(["label"], [[name] for name in grades[::-1] * 2])
    if ordered:
        assert [*read(path, form="grade").classes] == grades
    else:
        with pytest.raises(UserError, match="List them from the lowest up"):
            read(path, form="grade")


def test_other_data_must_have_the_models_unit(write, caplog):
    path = str(write(["weight"], [[f"{value} kg"] for value in GRAMS]))
    with pytest.raises(UserError, match=r"'weight \(g\)', and the data has 'weight \(kg\)'"):
        open_dataset(path, classes=("weight (g)",))
    assert open_dataset(path, classes=("age",)).names == ("age",)
    assert "'weight (kg)' is taken for the same" in caplog.text


def test_a_model_of_logarithms_is_no_start_for_zeros(write):
    dataset = open_dataset(str(write(["n"], [[n * n % 50] for n in range(50)])))
    with pytest.raises(UserError, match="cannot give 0"):
        Regression.of(dataset, Regression(("n",), 0.0))
    assert Regression.of(dataset, Regression(("n",), 0.5, 3)).centre == 3


@pytest.mark.parametrize("labels", [[[1.5], [2.5]], [[0, 1, 0], [1, -1, 0]]])
def test_rows_of_other_numbers_are_no_lists(labels):
    with pytest.raises(UserError, match=r"Label 0 is .*a single number"):
        read_arrays(np.zeros((2, 8, 8, 3), np.uint8), labels)


def test_a_column_of_remarks_is_passed_over(write):
    assert truths(read(write(["grams", "Remarks"], [[v, "dry"] for v in GRAMS]))).tolist() == GRAMS
    listing = read(write([*NAMES, "Note"], [[*row, "dry"] for row in MARKS]))
    np.testing.assert_array_equal(truths(listing), MARKS)
