"""Tables beyond a plain manifest: JSON, Parquet, ids, marks and the keys that explain them."""

import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.pictures import contents, encoded, noise, pixels, splits_of, write_classes, write_image

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.reading import Reading
from pib_jax.errors import UserError

RIGHT = [("images/0.png", "cat"), ("images/1.png", "dog"), ("images/2.png", "cat")]
PETS = list(enumerate(label for _, label in RIGHT))


@pytest.fixture
def root(tmp_path):
    return write_classes(tmp_path / "pets", {"images": 3})


def read(path, split="all", **keys):
    return contents(read_listing(str(path), reading=Reading(**keys)), split)


def opinion(*labels, **more):
    return {"result": [{"value": {"choices": list(labels)}}], **more}


def task(number, *opinions):
    return {"data": {"image": f"/data/upload/7/3fa85f64-{number}.png"}, "annotations": opinions}


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


TABLES = {
    "studio.json": json.dumps([task(n, opinion(pet)) for n, pet in PETS]),
    "skipped.json": json.dumps(
        [task(n, opinion("fox", was_cancelled=True), opinion(p), opinion(p)) for n, p in PETS]
    ),
    "short.json": json.dumps(
        [{"image": f"/data/local-files/?d=images%2F{n}.png", "choice": p, "id": n} for n, p in PETS]
    ),
    "studio.csv": "annotation_id,choice,id,image\n"
    + lines(f"{n},{pet},{n},/data/upload/7/3fa85f64-{n}.png" for n, pet in PETS),
    "metadata.jsonl": lines(json.dumps({"file_name": p, "label": [pet]}) for p, pet in RIGHT),
    "ids.tsv": "Id\tCategory\n" + lines(f"{n}\t{pet}" for n, pet in PETS),
    "frame.csv": ",name,label\n" + lines(f"{2 - n},{n},{pet}" for n, pet in PETS),
    "elsewhere.csv": "path,label\n" + lines(f"/kaggle/input/x/{n}.png,{p}" for n, p in PETS),
    "marks.csv": "image;cat;dog\n0;1.0;0.0\n1;0.0;1.0\n2;TRUE;FALSE\n",
    "labels/all.csv": "file,label\n" + lines(f"{n}.png,{pet}" for n, pet in PETS),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_from_its_folder_and_by_itself(root, name):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(TABLES[name])
    assert read(root) == RIGHT
    assert [(path[-12:], label) for path, label in read(root / name)] == RIGHT


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", [task(0, opinion("cat"), opinion("dog"))], "Give each image one label"),
        ("a.json", [task(0, {"result": 3})], "not in Label Studio's form"),
        ("a.json", [{}, "0.png"], "an object for each image"),
        ("a.jsonl", '{"file": "0.png", "label": "a"}\n{"file": ', "line 2 is not valid JSON"),
        ("a.jsonl", json.dumps(dict.fromkeys(range(10_001))), "over 10,000 columns"),
        ("a.csv", "image,cat,dog\n0,1,0\n1,1,1\n", "line 3: both 'cat' and 'dog' are marked"),
        ("a.csv", "image,cat,dog\n0,1,0\n1,0,1\n2,0,0\n", "line 4: the row has no label"),
        ("a.csv", "image,cat,dog\n0,1,0\n1,0,1\n2,?,1\n", r"line 4: 'cat' is '\?'"),
        ("a.csv", "left,right,label\n0,1,a\n1,2,b\n", "Name one as data.path_column"),
        ("a.csv", "file,label,is_val,is_test\n0,a,0,1\n", "Name one as data.split_column"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(root, name, text, message):
    (root / name).write_text(text if isinstance(text, str) else json.dumps(text))
    with pytest.raises(UserError, match=message):
        read(root / name)


def test_the_keys_overrule_the_headers(root):
    (root / "a.csv").write_text(
        "path,Crop File,label,Kind,split,round\n"
        + lines(f"{2 - n},{n},x,{pet},test,train" for n, pet in PETS)
    )
    keys = {"path_column": "crop_file", "label_column": "Kind", "split_column": "round"}
    assert read(root, "train", **keys) == RIGHT
    with pytest.raises(UserError, match=r"no header is 'fold'.*data\.split_column"):
        read(root, **keys | {"split_column": "fold"})


def test_an_id_that_fits_two_images_is_never_guessed(root):
    write_image(root / "thumbs/1.png")
    (root / "a.tsv").write_text(TABLES["ids.tsv"])
    with pytest.raises(UserError, match=r"'1' could be .*images/1\.png or .*thumbs/1\.png"):
        read(root)
    assert read(root, exclude=("thumbs",)) == RIGHT


def test_a_missing_image_is_not_replaced_by_its_namesake(root):
    (root / "a.csv").write_text("path,label\n" + lines(map(",".join, RIGHT)))
    (root / "other").mkdir()
    (root / "images/2.png").rename(root / "other/2.png")
    with pytest.raises(UserError, match=r"images/2\.png: no such file"):
        open_dataset(str(root))


def test_two_tables_must_be_chosen_between(root):
    for name in ("ids.tsv", "marks.csv", "sample_submission.csv"):
        (root / name).write_text(TABLES.get(name, TABLES["marks.csv"]))
    assert read(root) == RIGHT
    (root / "marks.csv").write_text(TABLES["marks.csv"].replace("TRUE;FALSE", "0;1"))
    with pytest.raises(UserError, match="several tables"):
        read(root)
    assert read(root, exclude=("marks.csv",)) == RIGHT


def test_class_folders_beside_a_table(tmp_path):
    write_classes(tmp_path, {"cat": 2, "dog": 2})
    table, from_folders = tmp_path / "a.csv", read(tmp_path)
    table.write_text("path,label\ncat/0.png,cat\ndog/0.png,cat\n")
    with pytest.raises(UserError, match="line 3 disagrees with the class folders"):
        read(tmp_path)
    assert read(tmp_path, label_column="label") == [("cat/0.png", "cat"), ("dog/0.png", "cat")]

    table.write_text("path,label\ncat/0.png,old\ndog/0.png,young\n")
    assert read(tmp_path) == [("cat/0.png", "old"), ("dog/0.png", "young")]
    assert read(tmp_path, label_column="folders") == from_folders

    table.write_text("path,age\ncat/0.png,old\ndog/0.png,young\n")
    listing = read_listing(str(tmp_path))
    assert contents(listing, "all") == from_folders
    assert "data.label_column" in listing.inventory.remarks[0]


def test_one_table_takes_the_splits_of_its_images_folders(tmp_path):
    write_classes(tmp_path, {"train": 2, "test": 1})
    (tmp_path / "a.csv").write_text("path,label\ntrain/0.png,a\ntrain/1.png,b\ntest/0.png,b\n")
    assert read(tmp_path, "test") == [("test/0.png", "b")]
    assert len(read(tmp_path, split_column="none")) == 3


def write_shard(path, seeds, labels, names=None):
    """As the Hub's library writes one."""
    table = pa.table(
        {"img": [{"bytes": encoded(noise(s)), "path": None} for s in seeds], "label": labels}
    )
    about = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), path)


@pytest.mark.parametrize("shard", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_the_hubs_shards_with_named_classes_and_withheld_labels(tmp_path, shard, caplog):
    names = ["wolf", "ant"]
    write_shard(tmp_path / shard.format("train", 0), [0, 1], [0, 1], names)
    write_shard(tmp_path / shard.format("train", 1), [2], [1], names)
    write_shard(tmp_path / shard.format("validation", 0), [3], [0], names)
    write_shard(tmp_path / shard.format("test", 0), [4], [-1], names)
    dataset = open_dataset(str(tmp_path))
    source = dataset.splits["trainval"]
    assert [dataset.classes[label] for label in source.labels] == ["wolf", "ant", "ant", "wolf"]
    assert pixels(source) == [noise(seed).tobytes() for seed in range(4)]
    assert "test" not in dataset.splits and "test images are unlabelled" in caplog.text


def test_a_parquet_file_that_changes_is_read_anew(tmp_path):
    for seeds in ([0, 1], [5, 6]):
        write_shard(tmp_path / "a.parquet", seeds, [0, 1])
        source = splits_of(read_listing(str(tmp_path / "a.parquet")))["all"]
        assert pixels(source) == [noise(seed).tobytes() for seed in seeds]


def test_a_parquet_table_of_paths(root):
    files = [{"bytes": None, "path": path} for path, _ in RIGHT]
    pq.write_table(pa.table({"image": files, "label": dict(RIGHT).values()}), root / "a.parquet")
    assert read(root) == RIGHT


def test_heic_needs_its_extra(tmp_path, monkeypatch):
    import pillow_heif

    write_classes(tmp_path, {"cat": 1})
    (tmp_path / "dog").mkdir()
    orange = bytes([250, 120, 10] * 64 * 32)
    pillow_heif.from_bytes("RGB", (64, 32), orange).save(tmp_path / "dog/IMG_1.HEIC")
    image = splits_of(read_listing(str(tmp_path)))["all"][1][0]
    assert image.size == (64, 32) and image.getpixel((9, 9)) == pytest.approx((250, 120, 10), abs=4)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        open_dataset(str(tmp_path))
