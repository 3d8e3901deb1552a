import pytest
from data.pictures import contents, splits_of, write_classes, write_image

from pib_jax.data.catalog import locate, open_dataset, read_listing
from pib_jax.errors import UserError


def test_numbered_classes_sort_by_value_and_litter_is_never_a_class(tmp_path, caplog):
    write_classes(
        tmp_path, dict.fromkeys(["10", "2/deep", "1", "__MACOSX", ".ipynb_checkpoints"], 1)
    )
    for litter in ("1/.DS_Store", "1/._0.png", "1/Thumbs.db", "notes/todo.txt"):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text("junk")
    write_image(tmp_path / "cover.png")
    listing = read_listing(str(tmp_path))
    assert listing.classes == ("1", "2", "10")
    assert contents(listing, "all") == [("1/0.png", "1"), ("2/deep/0.png", "2"), ("10/0.png", "10")]
    open_dataset(str(tmp_path))
    assert "Left out 1 unlabelled image" in caplog.text and "no images: " in caplog.text


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_splits_are_matched_by_name_when_one_lacks_a_class(tmp_path, val):
    counts = {"Train/ant": 2, "Train/bee": 2, f"{val}/Bee": 1, "TEST/ant": 1}
    dataset = open_dataset(str(write_classes(tmp_path / "unzipped", counts).parent))
    labels = {split: source.labels.tolist() for split, source in dataset.splits.items()}
    assert labels == {"train": [0, 0, 1, 1], "val": [1], "test": [0], "trainval": [0, 0, 1, 1, 1]}
    assert dataset.classes == ("ant", "bee") and dataset.drawn is None


def test_an_extra_class_in_validation_is_named_unless_train_declares_it(tmp_path):
    write_classes(tmp_path, {"train/ant": 1, "train/bee": 1, "val/wasp": 1})
    with pytest.raises(UserError, match=r"val/wasp.*'wasp'"):
        open_dataset(str(tmp_path))
    (tmp_path / "train/wasp").mkdir()
    assert open_dataset(str(tmp_path)).classes == ("ant", "bee", "wasp")


def test_train_can_be_a_class(tmp_path):
    write_classes(tmp_path, {"bus": 1, "train": 1})
    assert read_listing(str(tmp_path)).classes == ("bus", "train")


def test_an_unlabelled_test_folder_is_left_out_with_a_warning(tmp_path, caplog):
    write_classes(tmp_path, {"train/a": 1, "train/b": 1, "test": 3})
    assert list(splits_of(read_listing(str(tmp_path)))) == ["train"]
    open_dataset(str(tmp_path))
    assert "Left out 3 unlabelled images in test/" in caplog.text


def test_other_data_is_matched_to_a_model_by_name(tmp_path):
    source = str(write_classes(tmp_path, {"Wasp": 9, "ant": 1}))
    dataset = open_dataset(source, classes=["bee", "wasp", "ant"])
    assert list(dataset.splits) == ["test"] and dataset.classes == ("bee", "wasp", "ant")
    assert dataset.splits["test"].labels.tolist() == [1] * 9 + [2]
    with pytest.raises(UserError, match=r"ant/0\.png.*Unknown class 'ant'"):
        open_dataset(source, classes=["bee", "wasp"])


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({}, "no class folders"),
        ({".": 3}, "no class folders"),
        ({"cat": 3}, "one class only, 'cat'"),
        ({"test/a": 1, "test/b": 1}, "no training images"),
        ({"train/a": 1, "val/a": 1, "valid/a": 1}, "both the val split"),
        ({"cat": 1, "cat ": 1}, "differ only in spaces"),
    ],
)
def test_folders_that_cannot_train_say_why(tmp_path, counts, message):
    with pytest.raises(UserError, match=message):
        open_dataset(str(write_classes(tmp_path, counts)))


@pytest.mark.parametrize(
    ("source", "root", "message"),
    [
        ("", "", "is empty"),
        ("no/such/folder", "", "does not exist"),
        ("resisc45", "", "write vtab/resisc45"),
        ("vtab/eurosta", "", "Did you mean 'vtab/eurosat'"),
        ("vtab/eurosat", "no/such/root", "data.root"),
        ("tfds:huggingface:mnist", "", "tfds:NAME"),
    ],
)
def test_locate_refuses_what_is_not_there(source, root, message):
    with pytest.raises(UserError, match=message):
        locate(source, root)


def test_the_digits_have_fixed_stratified_splits():
    dataset = open_dataset("demo/digits", split_seed=5)
    assert [len(dataset.splits[s]) for s in ("train", "val", "test")] == [1085, 357, 355]
    assert dataset.drawn is None and set(dataset.splits["test"].labels) == set(range(10))
    assert dataset.splits["train"][0][0].getextrema()[0][1] > 200
