"""Images in the layouts in which they are published are read with at most a key or two."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from PIL import Image

from stoker import UserError

from fixtures import noise, write
from image_fixtures import labels_by_file, write_image, write_tree

LIST = ("data=image_list", "data.val_share=0")
KINDS = {f"{kind}_{n}": kind for kind in ("cat", "dog") for n in range(3)}
FILES = {f"{name}.jpg": kind for name, kind in KINDS.items()}


def lines(template, rows=KINDS):
    return "".join(template.format(name, kind) + "\n" for name, kind in rows.items())


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def test_kaggle_ids_are_found_in_the_folder_of_their_split(load, root):
    write_tree(root, *(f"{s}_images/{n}.png" for s in ("train", "test") for n in range(1, 5)))
    write(root / "train.csv", "id,diagnosis\n1,2\n2,1\n3,2\n4,1\n")
    write(root / "test.csv", "id\n1\n2\n")
    write(root / "sample_submission.csv", "id,diagnosis\n1,0\n2,0\n")
    with pytest.raises(
        UserError, match=r"(?s)test_images, train_images.*train\.csv.*data=image_list"
    ):
        load(root)
    data = load(root, *LIST)
    assert labels_by_file(data) == {"1.png": "2", "2.png": "1", "3.png": "2", "4.png": "1"}
    assert ["test_images" in data.splits[split].name(0) for split in ("train", "test")] == [
        False,
        True,
    ]


def test_oxford_pets_takes_the_photos_and_not_their_masks(load, root):
    write_tree(
        root, *(f"images/{n}.jpg" for n in KINDS), *(f"annotations/trimaps/{n}.png" for n in KINDS)
    )
    write(
        root / "annotations/trainval.txt",
        "#Image CLASS SPECIES\n" + lines("{} {} x{}".replace("x{}", "x")),
    )
    write(root / "annotations/test.txt", "cat_0 cat x\n")
    with pytest.raises(UserError, match=r"(?s)annotations, images.*trainval\.txt.*data=image_list"):
        load(root)
    data = load(root, *LIST, "data.label_column=1")
    assert labels_by_file(data) == FILES and data.summary.counts["test"] == 1
    alone = load(root / "annotations/trainval.txt", *LIST, "data.label_column=1")
    assert labels_by_file(alone) == FILES


def test_food_101_has_its_labels_in_its_paths(load, root):
    write_tree(
        root, *(f"images/{kind}/{name}.jpg" for name, kind in KINDS.items()), "images/dog/7.jpg"
    )
    write(root / "meta/train.txt", lines("{1}/{0}"))
    write(root / "meta/train.json", json.dumps({"cat": []}))
    write(root / "meta/test.txt", "dog/7\n")
    write(root / "meta/classes.txt", "cat\ndog\n")
    data = load(root, *LIST)
    assert (labels_by_file(data), labels_by_file(data, "test")) == (FILES, {"7.jpg": "dog"})


def test_ham10000_has_its_images_in_parts(load, root):
    write_tree(root, *(f"HAM_images_part_{at % 2}/{name}" for at, name in enumerate(FILES)))
    write(root / "HAM_metadata.csv", "lesion_id,image_id,dx,sex\n" + lines("L{1},{0},{1},{1}x"))
    with pytest.raises(UserError, match="look like the folders of a download"):
        load(root)
    with pytest.raises(UserError, match=r"data\.label_column"):
        load(root, *LIST)
    assert labels_by_file(load(root, *LIST, "data.label_column=dx")) == FILES


def test_two_folders_that_could_hold_the_images_are_asked_about(load, root):
    for folder, side in (("small", 8), ("large", 30)):
        for name in FILES:
            write_image(root / folder / name, noise(side, side))
    write(root / "labels.csv", lines("{},{}"))
    with pytest.raises(UserError, match=r"could be .* or .*data\.image_dir"):
        load(root, *LIST)
    assert labels_by_file(load(root, *LIST, f"data.image_dir={root / 'large'}")) == FILES


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\n" + lines("{}.jpg,{}")),
        ("metadata.jsonl", lines('{{"file_name": "{}.jpg", "label": "{}"}}')),
        ("list.json", json.dumps([{"image": name, "class": kind} for name, kind in FILES.items()])),
        (
            "_classes.csv",
            "filename, cat, dog\n"
            + "".join(f"{n}, {int(k == 'cat')}, {int(k == 'dog')}\n" for n, k in FILES.items()),
        ),
    ],
    ids=lambda value: value[:14],
)
def test_a_table_in_each_splits_folder(load, root, name, text):
    for split in ("train", "valid"):
        write(write_tree(root / split, *FILES) / name, text)
    data = load(root, *LIST)
    assert labels_by_file(data) == labels_by_file(data, "val") == FILES
    assert not data.summary.left_out and not data.summary.overlap


def test_one_table_over_folders_of_splits_obeys_them(load, root):
    write_tree(root, *(f"train/{name}" for name in FILES), "test/7.jpg")
    write(
        root / "metadata.csv", "file_name,label\n" + lines("train/{}.jpg,{}") + "test/7.jpg,dog\n"
    )
    data = load(root, *LIST)
    assert (labels_by_file(data), labels_by_file(data, "test")) == (FILES, {"7.jpg": "dog"})
    assert load(root, *LIST, "data.split_column=false").summary.counts["train"] == 7


def test_tiny_imagenet_has_class_folders_and_a_list(load, root):
    write_tree(root, *(f"train/{kind}/images/{name}" for name, kind in FILES.items()))
    write_tree(root, "val/images/0.jpg", "val/images/1.jpg", "test/images/2.jpg")
    listed = write(root / "val/val_annotations.txt", "0.jpg\tdog\t0\t9\n1.jpg\tcat\t3\t9\n")
    for more in ([], [f"data.val={listed}"]):
        data = load(root, *more)
        assert labels_by_file(data, "val") == {"0.jpg": "dog", "1.jpg": "cat"}
        assert labels_by_file(data) == FILES and data.summary.unlabelled == ["test"]


def test_a_training_list_with_validation_folders(load, root):
    write(write_tree(root, *FILES, "checked/dog/7.jpg") / "labels.csv", lines("{}.jpg,{}"))
    data = load(root / "labels.csv", *LIST, f"data.val={root / 'checked'}")
    assert (labels_by_file(data), labels_by_file(data, "val")) == (FILES, {"7.jpg": "dog"})


@pytest.mark.parametrize("cache", ["disk", "none"])
def test_a_hugging_face_repository_has_its_images_and_class_names_in_parquet(load, root, cache):
    def shard(path, labels):
        images = []
        for label in labels:
            Image.new("RGB", (16, 16), (100 * max(label, 0),) * 3).save(file := io.BytesIO(), "PNG")
            images.append({"bytes": file.getvalue(), "path": None})
        features = {"info": {"features": {"label": {"names": ["night", "dusk", "day"]}}}}
        table = pyarrow.table(
            {"img": images, "label": labels}, metadata={"huggingface": json.dumps(features)}
        )
        pyarrow.parquet.write_table(table, write(root / "plain_text" / path, ""), row_group_size=2)

    shard("train-00000-of-00002.parquet", [2, 0, -1])
    shard("train-00001-of-00002.parquet", [1, 2])
    shard("test-00000-of-00001.parquet", [-1])
    write(root / "README.md", "A dataset")
    data = load(root, *LIST, "augment=none", "sampler=sequential", f"data.cache={cache}")
    [batch] = data.train_dataloader()
    assert data.classes == ["night", "dusk", "day"] and data.summary.unlabelled == ["test"]
    assert batch["label"].tolist() == (batch["image"][:, 0, 0, 0] // 100).tolist() == [2, 0, 1, 2]


@pytest.mark.parametrize("stored", [(True, True), (False, False), (False, True)], ids=str)
def test_an_image_in_parquet_is_its_bytes_or_else_its_path(load, root, stored):
    rows = []
    for label in range(6):
        path = write_image(root / f"images/{label}.png", np.full((16, 16, 3), label, np.uint8))
        image = {"bytes": None, "path": f"images/{path.name}"}
        if stored[label % 2]:
            image = {"bytes": path.read_bytes(), "path": "gone.png"}
        rows.append({"source_path": f"/elsewhere/{label}.jpg", "image": image, "label": label})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "train.parquet")
    [batch] = load(root, *LIST, "augment=none", "sampler=sequential").train_dataloader()
    assert batch["label"].tolist() == batch["image"][:, 0, 0, 0].tolist() == [*range(6)]


def test_the_address_that_an_image_came_from_is_not_its_path(load, root):
    text = "url,saved_as,label\n" + lines("https://a.invalid/x{0}.jpg,{0}.jpg,{1}")
    assert labels_by_file(load(write(write_tree(root, *FILES) / "a.csv", text), *LIST)) == FILES


def test_a_workbook_with_a_title_and_a_total(load, root):
    with xlsxwriter.Workbook(write_tree(root, *FILES) / "labels.xlsx") as book:
        book.add_worksheet("Notes").write_row(0, 0, ["By the lab"])
        sheet, rows = (
            book.add_worksheet("Pets"),
            [["Our pets"], [], ["Foto", "Tier"], *FILES.items(), ["Total", 6]],
        )
        for at, row in enumerate(rows):
            sheet.write_row(at, 1, row)
    with pytest.raises(UserError, match=r"sheets Notes, Pets.*data\.sheet"):
        load(root, *LIST)
    data = load(root, *LIST, "data.sheet=Pets")
    assert labels_by_file(data) == FILES
    assert data.summary.left_out == {"a title, or a repeat of the header": 1, "a total row": 1}


def test_rows_that_start_with_a_hash_and_cells_with_line_breaks_are_samples(load, root):
    text = "label,path,note\n" + lines('#1 {1},{0}.jpg,"seen\ntwice"') + "# Checked in May\n"
    data = load(write(write_tree(root, *FILES) / "a.csv", text), *LIST)
    assert labels_by_file(data) == {name: f"#1 {kind}" for name, kind in FILES.items()}
    assert data.summary.left_out == {"a comment": 1}


def test_an_empty_label_column_is_not_replaced_by_another(load, root):
    table = write(write_tree(root, *FILES) / "a.csv", "path,label,weight\n" + lines("{}.jpg,,{}"))
    for more in ([], ["data.on_error=skip"]):
        with pytest.raises(UserError, match="label column is empty"):
            load(table, *LIST, *more)


def test_overlapping_columns_are_tags(load, root):
    text = "path,fur,tail\n" + "".join(
        f"{name},{at % 2},{at // 4}\n" for at, name in enumerate(FILES)
    )
    data = load(write(write_tree(root, *FILES) / "a.csv", text), *LIST, "sampler=sequential")
    [batch] = data.train_dataloader()
    assert (data.summary.targets, data.classes) == ("tags", ["fur", "tail"])
    assert batch["label"].tolist() == [[at % 2, at // 4] for at in range(6)]


def test_a_validation_list_needs_labels(load, root):
    write(write_tree(root, *FILES) / "train.csv", lines("{}.jpg,{}"))
    write(root / "val.csv", lines("{}.jpg"))
    with pytest.raises(UserError, match=r"val\.csv has no labels"):
        load(root, *LIST)
