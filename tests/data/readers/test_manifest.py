import csv
import io
import unicodedata

import pytest
from data.pictures import contents, splits_of, write_image
from hypothesis import given
from hypothesis import strategies as st

from pib_jax.data.catalog import open_dataset, read_listing
from pib_jax.data.readers.text import read_text
from pib_jax.errors import UserError

FILES = ["img/a.png", "img/b c.png", "img/é,;1.png"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifest")
    for name in [*FILES, "images/bare.png"]:
        write_image(folder / name)
    return folder


def read(folder, text, encoding="utf-8"):
    (folder / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return read_listing(str(folder / "m.csv"))


@given(
    labels=st.lists(
        st.sampled_from(["cat", "Müller's", 'a "b", c; d', "007", "1.5", "-1", "None", "=A1"]),
        min_size=3,
        max_size=3,
    ),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.permutations(range(3)),
    case=st.sampled_from([str.lower, str.upper, str.title, " {} ".format]),
    titles=st.lists(
        st.sampled_from([[], ["Birds, 2024; labels"], ["Source", "survey"]]), max_size=3
    ),
    gap=st.sampled_from([None, [], ["", "", ""]]),
    slash=st.sampled_from("/\\"),
)
def test_every_way_to_save_a_table_reads_the_same(
    folder, labels, delimiter, encoding, newline, quoting, order, case, titles, gap, slash
):
    rows = [[case("path"), case("label"), "notes"]]
    rows += [[f.replace("/", slash), x, "two\nlines"] for f, x in zip(FILES, labels, strict=True)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows(titles)
    for row in rows:
        writer.writerows([[row[column] for column in order], *([] if gap is None else [gap])])
    listing = read(folder, text.getvalue().replace("\n", newline), encoding)
    assert contents(listing, "all") == list(zip(FILES, labels, strict=True))


@given(
    st.binary(max_size=60) | st.text('path,label;\t"\n\r\0a.png1 #\\~', max_size=60).map(str.encode)
)
def test_any_bytes_give_rows_or_a_message(folder, junk):
    for data in (junk, b"path,label\nimg/a.png,cat\n" + junk):
        try:
            assert len(splits_of(read(folder, data))["all"]) > 0
        except UserError as error:
            assert "m.csv" in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nFile Name;Class\nimg/a.png;cat\nimg/b c.png;dog",
        "img/a.png,cat\nimg/b c.png,dog\n",
        "path,label,,\n./img/a.png , cat\u00a0,,\n# checked\nPath,Label\nIMG/B C.PNG,dog\u200b\n",
        "path,label\nC:\\Users\\me\\img\\a.png,cat\nc:\\users\\me\\img\\b c.png,dog\n",
        'image,class_id,class_name,split\nimg/a.png,1,="cat",\nimg/b c.png,0,dog,\n',
    ],
)
def test_typed_variants(folder, text):
    assert contents(read(folder, text), "all") == [("img/a.png", "cat"), ("img/b c.png", "dog")]


def test_paths_may_be_absolute_decomposed_or_under_images(folder):
    decomposed = unicodedata.normalize("NFD", FILES[2])
    listing = read(folder, f'path,label\n{folder}/img/a.png,a\n"{decomposed}",b\nbare.png,c')
    assert [path for path, _ in contents(listing, "all")] == [FILES[0], FILES[2], "images/bare.png"]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["10", "2.0", "2"], ("2", "10")),
        (["1.2E+01", "12", "\uff13"], ("3", "12")),
        (["\x1b[32mcat\x1b[0m", "cat", "1e5"], ("1e5", "cat")),
        (["Cat", "cat", "cat"], ("cat",)),
        (["A", "a", "B"], ("A", "B", "a")),
        (["EU", "NA", "EU"], ("EU", "NA")),
        (["1.10", "1.1", "1"], ("1", "1.1", "1.10")),
    ],
)
def test_which_labels_are_one_class(folder, labels, classes):
    rows = "".join(f'"{path}",{label}\n' for path, label in zip(FILES, labels, strict=True))
    assert read(folder, f"path,label\n{rows}").classes == classes


@pytest.mark.parametrize("header", ["Split", "used for"])
def test_the_split_column_is_found_by_name_or_by_content(folder, header):
    listing = read(folder, f"path,label,{header}\nimg/a.png,x,Training\nimg/b c.png,x, VALID")
    assert contents(listing, "train") == [("img/a.png", "x")]
    assert contents(listing, "val") == [("img/b c.png", "x")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("path,size\nimg/a.png,big\n", "line 1: no header.*'size'"),
        ("path,class,category\nimg/a.png,a,b\n", "line 1.*'class' and 'category'"),
        ("path,label\n\nimg/a.png,\n", "line 3.*no label"),
        ("path,label\nimg/a.png,#N/A\n", "line 2: the label is missing"),
        ("path,label\nimg/a.png,1\nimg/b c.png,NA\n", "line 3: the label is missing"),
        ("path,label\nimg/a.png,wren\nimg/b c.png,NA\n", "line 3: NA may mark a gap"),
        ("path,label\n,cat\n", "line 2: the path is missing"),
        ("path,label\nimg/a.png,cat, tabby\n", "line 2: 3 cells"),
        ('path,label,note\nimg/a.png,cat,"5 inch\nimg/b c.png,dog,\n', "line 2.*not closed"),
        ("path,label,split\nimg/a.png,cat,train\nimg/b c.png,cat,\n", "line 3: the split is ''"),
        ("path,label,split\nimg/a.png,cat,holdout\n", "line 2: the split is 'holdout'"),
        ("path,label\nimg/a.png,cat\nimg/a.png,dog\n", "line 3.*line 2.*one label"),
        ("path,label\nimg/a.png,cat\nimg/z.png,dog\n", r"z\.png: no such file.*m\.csv, line 3"),
        (
            "path,label,split\nimg/a.png,cat,train\nimg/b c.png,cats,test\n",
            "line 3.*'cats'. Did you mean 'cat'",
        ),
        (b"PK\x03\x04", "damaged, or is not a workbook"),
        (b"\xef\xbb\xbfpath,label\nimg/a.png,cat\nb.png,\x81\n", "line 3.*UTF-8"),
    ],
)
def test_what_is_ambiguous_names_the_file_line_and_cause(folder, text, message):
    (folder / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(UserError, match=message) as caught:
        open_dataset(str(folder / "m.csv"))
    assert "m.csv" in str(caught.value)


def test_a_folder_stands_for_its_manifests(tmp_path):
    for name in "ab":
        write_image(tmp_path / f"images/{name}.png")
    (tmp_path / "labels.csv").write_text("path,label\na.png,x\n")
    assert contents(read_listing(str(tmp_path)), "all") == [("images/a.png", "x")]
    (tmp_path / "labels.csv").rename(tmp_path / "train.csv")
    (tmp_path / "Test.csv").write_text("path,label\nb.png,x\n")
    assert contents(read_listing(str(tmp_path)), "test") == [("images/b.png", "x")]


@pytest.mark.parametrize(
    ("folders", "classes"),
    [(("batch1", "batch2"), ("cat", "dog")), (("cat", "dog"), ("cat", "dog"))],
)
def test_a_manifest_beside_several_folders(tmp_path, folders, classes):
    from PIL import Image

    from pib_jax.data.catalog import read_listing

    for number, folder in enumerate(folders):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / folder / "1.png")
    rows = "".join(
        f"{folder}/1.png,{label}\n" for folder, label in zip(folders, classes, strict=True)
    )
    (tmp_path / "labels.csv").write_text(f"path,label\n{rows}")
    listing = read_listing(str(tmp_path))
    assert listing.classes == classes
    assert listing.variant == ("folders" if "cat" in folders else "manifest")


def test_utf8_is_known_by_its_last_bytes(tmp_path):
    (tmp_path / "list.txt").write_bytes((text := "a.png 0\n" * 99_999 + "\xe9").encode())
    assert read_text(tmp_path / "list.txt") == text


def labelled(labels, note=""):
    rows = zip(FILES[:2], labels.split(","), strict=True)
    return "path,label,note\n" + "".join(f"{path},{label},{note}\n" for path, label in rows)


@pytest.mark.parametrize("labels", ["Größe,Müller", "chêne,frêne", "maçã,limão", "10 µm,5°"])
def test_western_names_come_out_as_typed(folder, labels):
    listing = read(folder, labelled(labels), "cp1252")
    assert [label for _, label in contents(listing, "all")] == labels.split(",")
    assert not listing.inventory.remarks


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("gbk", "划痕,正常"),
        ("gbk", "狗,ok"),
        ("cp932", "猫,犬"),
        ("cp949", "양품,불량"),
        ("big5", "貓,狗"),
        ("cp1251", "кот,пёс"),
        ("cp1250", "kočka,pes"),
        ("cp1250", "łuska,dobry"),
        ("cp1254", "köpek,kuş"),
        ("mac_roman", "café,ok"),
    ],
)
def test_other_code_pages_are_never_garbled(folder, encoding, labels):
    with pytest.raises(UserError, match=r"m\.csv, line \d: .*encoding.*UTF-8"):
        read(folder, labelled(labels), encoding)
    assert set(read(folder, labelled(labels)).classes) == set(labels.split(","))


def test_another_code_page_does_no_harm_in_a_column_of_notes(folder):
    assert read(folder, labelled("a,b", "划痕"), "gbk").classes == ("a", "b")


def test_a_garbled_path_or_list_names_the_encoding(folder):
    (folder / "m.txt").write_bytes("img/a.png 狗\n".encode("gbk"))
    with pytest.raises(UserError, match="line 1: the file's encoding"):
        read_listing(str(folder / "m.txt"))
    with pytest.raises(UserError, match="line 3: the file's encoding"):
        read(folder, "path,label\nimg/a.png,a\n照片.png,b\n", "gbk")
