import pytest

from stoker import UserError

from image_fixtures import labels_by_file, write_tree

A, B, C = "my cat 01.jpg", "狗.png", "sub/c.JPG"
EXPECTED = {A: "3", B: "10", "c.JPG": "3"}
PLAIN = f"{A} 3\n{B} 10\n{C} 3\n"
CSV = f"path,label\n{A},3\n{B},10\n{C},3\n"


@pytest.fixture
def folder(tmp_path):
    return write_tree(tmp_path / "pets", A, B, C)


@pytest.fixture
def read(load, folder):
    def read(text, *overrides, encoding="utf-8"):
        (folder / "list.txt").write_bytes(text.encode(encoding))
        return load(folder / "list.txt", "data=image_list", "data.val_share=0", *overrides)

    return read


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "  \r\n\r\n"),
        PLAIN.replace("\n", "\r").replace("/", "\\"),
        f"# Pets\nfile label\n{PLAIN}",
        f'"{A}"   3\n./{B}   10\n{C}   3',
        CSV,
        CSV.partition("\n")[2],
        CSV.replace(",", ";"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , "),
        CSV.replace("\n", ",,\n") + ",,,\n",
        "sep=;\n" + CSV.replace(",", ";"),
        f"Exported pets,\n,\n{CSV}",
        f'"Class","File name"\n"3","{A}"\n"10","{B}"\n"3","{C}"\n',
        f",image,breed\n0,{A},3.0\n1,{B},10.0\n2,{C},3.0\n",
        f"id,image,width,label\n7,{A},24,3\n8,{B},24,10\n9,{C},24,3\n",
    ],
)
def test_ordinary_lists_give_the_same_labels(read, text):
    datamodule = read(text)
    assert labels_by_file(datamodule) == EXPECTED
    assert datamodule.classes == ["3", "10"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", [PLAIN, CSV])
def test_a_byte_order_mark_gives_the_encoding(read, text, encoding):
    assert labels_by_file(read(text, encoding=encoding)) == EXPECTED


def test_a_legacy_encoding_is_asked_for_and_never_guessed(read):
    with pytest.raises(UserError, match=r"line 3, is not utf-8.*data\.encoding=gb18030"):
        read(CSV, encoding="gbk")
    assert labels_by_file(read(CSV, "data.encoding=gbk", encoding="gbk")) == EXPECTED


def test_labels_are_ordinary_strings(read):
    typed = "data.targets=classes"
    assert read(f'{A},NA\n{B},null\n{C},"big, old"\n', typed).classes == ["NA", "big, old", "null"]
    assert read(f'{A}\t12" disc\n{B}\tNone\n', typed).classes == ['12" disc', "None"]
    assert read(f"{A},0\n{B},1\n").classes == ["0", "1"]
    assert read(f"file,breed\n{A},0\n{B},1\n").classes == ["0", "1"]


def test_labels_that_look_alike_stay_apart_with_a_warning(read, capsys):
    assert read(f"{A},cat\n{B},Cat.\n{C},dog\n").classes == ["Cat.", "cat", "dog"]
    assert "separate classes: 'Cat.' and 'cat'." in capsys.readouterr().err


def test_an_unclear_label_column_is_shown_and_can_be_chosen(read):
    text = f"file,colour,species\n{A},red,cat\n{B},blue,dog\n"
    with pytest.raises(
        UserError, match=r"(?s)1  colour: 'red'.*2  species: 'cat'.*data\.label_column"
    ):
        read(text)
    assert read(text, "data.label_column=species").classes == ["cat", "dog"]
    assert read(text, "data.label_column=1").classes == ["blue", "red"]
    with pytest.raises(UserError, match="label_column=kind is not a column"):
        read(text, "data.label_column=kind")


@pytest.mark.parametrize(
    ("text", "faults"),
    [
        (
            f"{PLAIN}gone.jpg 3\n\n{A}\n",
            ["line 4: there is no file 'gone.jpg'", "line 6: it has no label"],
        ),
        (f"{CSV}{A},\n{B},big,dog\n", ["line 5: it has no label", "line 6: it has 3 cells"]),
        (f'{CSV}{A},"3\n,10\n', ["line 5: a quote is never closed", "line 6: it names no image"]),
    ],
)
def test_bad_lines_are_reported_by_number_and_follow_on_error(read, text, faults):
    with pytest.raises(UserError, match=r"data\.on_error=skip") as raised:
        read(text)
    assert [fault for fault in faults if fault in str(raised.value)] == faults
    datamodule = read(text, "data.on_error=skip")
    assert (labels_by_file(datamodule), datamodule.summary.skipped) == (EXPECTED, 2)


def test_a_bad_first_line_is_not_taken_for_a_header(read):
    with pytest.raises(UserError, match="line 1: there is no file 'cat'"):
        read(f"cat,3\n{A},3\n{B},10\n")


def test_a_split_column_is_obeyed(read):
    datamodule = read(f"path,label,split\n{A},cat,train\n{B},dog,train\n{C},dog,test\n")
    assert labels_by_file(datamodule) == {A: "cat", B: "dog"}
    assert labels_by_file(datamodule, "test") == {"c.JPG": "dog"}


def test_a_root_holds_a_list_for_each_split(load, tmp_path):
    root = write_tree(
        tmp_path / "d", "train_images/1.png", "train_images/2.png", "test/4.png", "3.png"
    )
    lists = {
        "train.csv": "image,label\n1.png,cat\n2.png,dog",
        "val_list.txt": f"{root / '3.png'} dog",
        "test.csv": "image\n4.png",
        "classes.txt": "cat\ndog",
    }
    for name, text in lists.items():
        (root / name).write_text(text, encoding="utf-8")
    datamodule = load(root, "data=image_list")
    assert labels_by_file(datamodule) == {"1.png": "cat", "2.png": "dog"}
    assert labels_by_file(datamodule, "val") == {"3.png": "dog"}
    assert labels_by_file(datamodule, "test") == {"4.png": None}


def test_images_elsewhere_need_image_dir(read, tmp_path):
    elsewhere = write_tree(tmp_path / "elsewhere", "x.png", "y.png")
    with pytest.raises(UserError, match=r"line 1 names x\.png.*data\.image_dir"):
        read("x.png 0\ny.png 1")
    datamodule = read("x.png 0\ny.png 1", f"data.image_dir={elsewhere}")
    assert labels_by_file(datamodule) == {"x.png": "0", "y.png": "1"}


@pytest.mark.parametrize("text", ["", "path,label\n", "PK\x03\x04", "just some words\n"])
def test_a_file_that_lists_nothing_is_refused(read, text):
    with pytest.raises(UserError, match=r"list\.txt (names no image|is an archive)"):
        read(text)


def test_thousands_of_missing_files_are_counted_and_a_few_are_shown(read):
    with pytest.raises(UserError, match=r"(?s)3,000 samples.*gone0\.jpg.*2,950 more") as raised:
        read(CSV + "".join(f"gone{n}.jpg,3\n" for n in range(3000)))
    assert len(str(raised.value).splitlines()) < 60
