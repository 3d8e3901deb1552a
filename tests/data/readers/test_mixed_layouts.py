"""Folders in which tables, splits and class folders compete."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.odd_folders import BIRDS, images, table
from data.pictures import contents, encoded, noise, splits_of

from pib_jax.data.catalog import read_listing
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError


def read(root, **keys):
    return read_listing(str(root), reading=Reading(**keys))


def sizes(listing):
    return {split: len(source) for split, source in splits_of(listing).items()}


def refusal(root, **keys):
    with pytest.raises(UserError) as caught:
        read(root, **keys)
    return str(caught.value)


def remarks(listing):
    return " ".join(listing.inventory.remarks)


def test_one_wordy_training_folder_beside_unlabelled_images(tmp_path):
    listing = read(images(tmp_path, "TrainingData/{bird}/{n}.png", "to_predict/{n}.png"))
    assert (listing.classes, sizes(listing)) == (BIRDS, {"train": 30})


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["seg_train/{bird}", "seg_pred"], "seg_train lies among"),
        (["{bird}", "again/{bird}"], "again lies among"),
        (["small/v1/{bird}", "large/v2/{bird}"], "the same subfolders (crow, gull, wren)"),
        (["a/train", "a/test", "b/train", "b/test"], "put them above the classes"),
        (["images_1", "images_2"], "suggest parts of the data"),
        (["small/{k}", "large/{k}"], "the same subfolders (0, 1, 2)"),
    ],
)
def test_folders_that_are_hardly_classes_must_be_confirmed(tmp_path, patterns, cause):
    message = refusal(images(tmp_path, *(p + "/{n}.png" for p in patterns)))
    assert cause in message and "data.label_column=folders" in message
    assert set(read(tmp_path, label_column="folders").classes) == {
        p.name for p in tmp_path.iterdir()
    }


@pytest.mark.parametrize("inner", ["{n}/0", "cam{k}/{n}", "Imgs/{n}"])
def test_subjects_and_cameras_within_classes_are_no_classes(tmp_path, inner):
    assert read(images(tmp_path, f"bad/{inner}.png", f"good/{inner}.png")).classes == (
        "bad",
        "good",
    )


def test_a_table_for_one_split_and_class_folders_for_another(tmp_path):
    images(tmp_path, "train/{bird}/{n}.png", "val/{n}.png")
    table(tmp_path / "val/labels.csv", "file,label", "{n}.png,{bird}")
    listing = read(tmp_path)
    assert (listing.classes, sizes(listing)) == (BIRDS, {"val": 30, "train": 30})
    assert all(f"/{bird}/" in path for path, bird in contents(listing, "train"))
    assert not listing.inventory.left_out and not remarks(listing)

    table(tmp_path / "val/labels.csv", "file,label", "{n}.png,{k}")
    listing = read(tmp_path)
    assert listing.classes == BIRDS and "the tables, which name other classes" in remarks(listing)


def test_a_vague_column_that_overrules_class_folders_must_be_confirmed(tmp_path):
    images(tmp_path, "{bird}/{n}.png")
    table(tmp_path / "credits.csv", "file,category", lambda n, bird, k: f"{bird}/{n}.png,CC{n % 2}")
    assert "or the folders crow, gull, wren" in refusal(tmp_path)
    assert not remarks(read(tmp_path, label_column="category"))


@pytest.mark.parametrize("place", ["p{n}/{bird}/0.png", "site_{k}/{bird}/{n}.png"])
def test_a_table_is_read_if_its_labels_name_folders_below_the_top(tmp_path, place):
    table(images(tmp_path, place) / "a.csv", "path,label", place + ",{bird}")
    assert read(tmp_path).classes == BIRDS


@pytest.mark.parametrize(
    ("folder", "header", "cells", "stops"),
    [
        ("{bird}", "Befund", lambda n: "ab"[n % 2], True),
        ("clinic_{k}", "age,Diagnosis", lambda n: f"{n},{'ab'[n % 2]}", True),
        ("{bird}", "age,sex", lambda n: f"{n},{'fm'[n % 2]}", False),
        ("{bird}", "Camera", lambda n: ("left", "right")[n % 2], False),
        ("{bird}", "rig", lambda n: f"r{n % 2}", False),
        ("{bird}", "ring", lambda n: n // 2, False),
    ],
)
def test_a_column_that_may_hold_the_labels_stops_the_run(tmp_path, folder, header, cells, stops):
    images(tmp_path, folder + "/{n}.png")
    table(tmp_path / "a.csv", f"image,{header}", lambda n, **_: f"{n}.png,{cells(n)}")
    if stops:
        assert "data.label_column=folders" in refusal(tmp_path)
        assert read(tmp_path, label_column=header.split(",")[-1]).classes == ("a", "b")
    else:
        assert read(tmp_path).classes == BIRDS


def test_batches_with_an_annotation_file_for_each_image_are_no_classes(tmp_path):
    for path in list(images(tmp_path, "batch_{k}/x{n}.png").glob("*/*")):
        path.with_suffix(".xml").write_text("<annotation/>")
    for k in range(3):
        (tmp_path / f"batch_{k}").rename(tmp_path / f"batch_{'abc'[k]}")
    assert "x0.xml are not read" in refusal(tmp_path)
    assert len(read(tmp_path, label_column="folders").classes) == 3


def test_unrelated_tables_do_not_disturb_class_folders(tmp_path):
    images(tmp_path, *(bird + "/{n}.png" for bird in BIRDS))
    table(tmp_path / "log.csv", "epoch,loss", "{n},0.5")
    (tmp_path / "class_names.json").write_text('["crow"]')
    pq.write_table(pa.table({"vector": [[0.5]]}), tmp_path / "train_vectors.parquet")
    listing = read(tmp_path)
    assert listing.classes == BIRDS and not remarks(listing)
    assert len(listing.inventory.left_out["table(s), not used"]) == 3


def test_groups_come_from_a_table_of_their_own(tmp_path):
    images(tmp_path, "{bird}/{n}.png")
    table(tmp_path / "rings.csv", "id,subject,age", lambda n, bird, k: f"{n},{bird}{n // 6},1")
    listing = read(tmp_path)
    assert (listing.group_name, len(set(listing.table["given_group"]))) == ("subject", 15)
    assert not listing.inventory.left_out and not remarks(listing)


@pytest.mark.parametrize(
    ("header", "cells", "chosen"),
    [
        ("lesion_id,video_id", lambda n: f"{n},{n // 6}", "video_id"),
        ("patient_id,lesion_id", lambda n: f",{n // 6}", "lesion_id"),
        ("group,patient_id", lambda n: f"{'AB'[n < 12]},{n // 6}", "patient_id"),
        ("session_id,subject", lambda n: f"{n % 4},{n // 4}", "subject"),
        ("lesion_id,patient_id", lambda n: f"{n // 2},{n // 15}", "patient_id"),
        ("study_id,lesion_id", lambda n: f"S1,{n // 6}", "lesion_id"),
    ],
)
def test_the_group_is_chosen_by_its_values(tmp_path, header, cells, chosen):
    images(tmp_path, "{n}.png")
    table(tmp_path / "a.csv", f"file,label,{header}", lambda n, bird, k: f"{n},{bird},{cells(n)}")
    assert read(tmp_path).group_name == chosen


@pytest.mark.parametrize(
    ("header", "values", "declared"),
    [
        ("patient", ("yes", "no"), False),
        ("subject", ("indoor", "outdoor"), False),
        ("part_number", ("A-1", "B-2"), False),
        ("session_id", "12", False),
        ("session_id", "1234", True),
        ("subject_id", "01", True),
        ("patient", "AB", True),
    ],
)
def test_a_vague_header_with_few_values_declares_no_groups(tmp_path, header, values, declared):
    def row(n, bird, k):
        return f"{n},{bird},{values[n % len(values)]}"

    table(images(tmp_path, "{n}.png") / "a.csv", f"file,label,{header}", row)
    listing = read(tmp_path)
    assert (listing.group_name == header) == declared == (header not in listing.inventory.cells)
    assert read(tmp_path, group=header).group_name == header


@pytest.mark.parametrize(
    ("header", "cells"), [("folder", ("north", "south")), ("is_valid", ("False", "True"))]
)
def test_a_row_tells_which_of_two_namesakes_it_means(tmp_path, header, cells):
    places = ("north", "south") if header == "folder" else ("train", "val")
    images(tmp_path, *(place + "/{n}.png" for place in places))
    table(
        tmp_path / "a.csv",
        f"{header},file,label",
        lambda n, bird, k: f"{cells[n % 2]},{n}.png,{bird}",
    )
    wanted = [f"{tmp_path}/{places[n % 2]}/{n}.png" for n in range(30)]
    assert read(tmp_path).table["path"].tolist() == wanted


def test_columns_without_a_role_are_kept_from_every_table(tmp_path):
    images(tmp_path, "{bird}/{n}.png")
    table(tmp_path / "a.csv", "file,label,reel", "{bird}/{n}.png,{bird}, r  {k}")
    table(tmp_path / "b.csv", "id,nest", "{n},N{n}")
    for source in (tmp_path, tmp_path / "a.csv"):
        listing = read(source, exclude=("0.png",))
        reels = [listing.inventory.cells["reel"][path] for path in listing.table["path"]]
        assert reels == [f"r {label}" for label in listing.table["label"]]
    cells = read(tmp_path).inventory.cells
    assert set(cells) == {"reel", "nest"} and cells["nest"][f"{tmp_path}/gull/4.png"] == "N4"


@pytest.mark.parametrize("names", [("decoy", "split", "target"), ("car", "person")])
def test_a_class_may_be_named_like_a_column(tmp_path, names):
    def marks(n, **_):
        return ",".join([str(n), *("01"[n % len(names) == k] for k in range(len(names)))])

    images(tmp_path, "{n}.png")
    table(tmp_path / "a.csv", ",".join(["file", *names]), marks)
    assert contents(read(tmp_path), "all")[:2] == [("0.png", names[0]), ("1.png", names[1])]


def test_a_second_column_of_labels_is_remarked_on_if_it_differs(tmp_path):
    images(tmp_path, "{n}.png")
    table(tmp_path / "a.csv", "file,label,class_id", "{n},{bird},{k}")
    assert not remarks(read(tmp_path))
    table(tmp_path / "a.csv", "file,label,choice", lambda n, bird, k: f"{n},{bird},{n % 2}")
    assert "taken from 'label', and 'choice' differs" in remarks(read(tmp_path))


@pytest.mark.parametrize(
    ("header", "values", "used", "split"),
    [
        ("is_training_image", "01", True, "test"),
        ("validation", "10", False, "val"),
        ("set", ("holdout", "train"), False, None),
    ],
)
def test_a_column_that_marks_a_split(tmp_path, header, values, used, split):
    images(tmp_path, "{n}.png")
    table(
        tmp_path / "a.csv", f"file,label,{header}", lambda n, bird, k: f"{n},{bird},{values[n > 5]}"
    )
    if used:
        assert not remarks(read(tmp_path))
    else:
        assert f"{header!r} may give the splits" in refusal(tmp_path)
        assert sizes(read(tmp_path, split_column="none")) == {"all": 30}
    if split:
        assert sizes(read(tmp_path, split_column=header)) == {"train": 24, split: 6}


def test_split_folders_that_a_table_overrules_must_be_confirmed(tmp_path):
    def place(n, bird, k):
        return f"{('train', 'test', 'more')[n // 12]}/{n}.png,{bird}"

    images(tmp_path, *(f"{folder}/{{n}}.png" for folder in ("train", "test", "more")))
    labels = table(tmp_path / "labels.csv", "file,label", place)
    assert "6 lie in none" in refusal(tmp_path)
    assert sizes(read(tmp_path, split_column="none")) == {"all": 30}
    labels.rename(tmp_path / "train_labels.csv")
    assert "lists 12 image(s) in a test folder" in refusal(tmp_path)
    assert sizes(read(tmp_path, split_column="none")) == {"train": 30}


def test_shards_belong_together_by_their_names(tmp_path):
    rows = {"path": ["gone.png"] * 2, "image": [encoded(noise(n)) for n in range(2)]}
    shard = pa.table(rows | {"label": [0, 1]})
    pq.write_table(shard, tmp_path / "train-00000-of-00003.parquet")
    listing = read(tmp_path)
    assert splits_of(listing)["train"][1][0].tobytes() == noise(1).tobytes()
    assert "Only 1 of the 3 files" in remarks(listing)
    pq.write_table(shard, tmp_path / "train_blurred-00000-of-00003.parquet")
    with pytest.raises(UserError, match="several tables"):
        read(tmp_path)
