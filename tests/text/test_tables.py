"""A table, as people really save it, gives the same records as a clean one."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import UserError
from stoker.readers.tables.sniff import Sniffer
from stoker.readers.tables.table import Reader
from stoker.samples.info import Reason

from fixtures import write
from text_fixtures import as_csv, reviews

PLAIN = [*reviews(90), ("NA", "None"), ("null", "NA"), ("café, 好; a|b", "pos"), ("nan", "null")]
AWKWARD = [
    *PLAIN,
    ('she said "no"', "neg"),
    ('"yes', "pos"),
    ("two\nlines", "neg"),
    ("a\tb", "pos"),
]
SWAPPED = [(label, text) for text, label in AWKWARD]
NUMBERED = [(at, *row) for at, row in enumerate(AWKWARD)]


def records(path, **said):
    return list(Reader(Sniffer(**said).table(path)).records)


@pytest.fixture
def read(tmp_path):
    def read(text, name="data.csv", saved_as="utf-8", **said):
        found = records(write(tmp_path / name, text, saved_as), **said)
        found = [record for record in found if record.problem not in (Reason.TITLE, Reason.TOTAL)]
        assert not [record for record in found if record.problem]
        return [(r.text, *[r.pair] * (r.pair is not None), r.label) for r in found]

    return read


@pytest.mark.parametrize(
    "text",
    [
        as_csv(AWKWARD),
        as_csv(AWKWARD, None),
        as_csv(SWAPPED, None),
        as_csv(SWAPPED, ("Label", " Text ")),
        as_csv(AWKWARD, ("Frage", "Klasse")),
        as_csv(AWKWARD, ("评论", "类别")),
        as_csv(AWKWARD, ("0", "1")),
        as_csv(AWKWARD, delimiter=";"),
        as_csv(AWKWARD, None, delimiter=";"),
        as_csv(AWKWARD, delimiter="|"),
        as_csv(AWKWARD, delimiter="\t"),
        as_csv(SWAPPED, None, delimiter="\t"),
        as_csv(AWKWARD, quoting=csv.QUOTE_ALL),
        as_csv(AWKWARD, delimiter="\t", quoting=csv.QUOTE_ALL),
        as_csv(AWKWARD, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
        as_csv(AWKWARD).replace("\n", "\r\n"),
        as_csv(AWKWARD).replace("\n", "\r"),
        as_csv(AWKWARD, lineterminator="\n\n").rstrip(),
        as_csv([(*row, "", "") for row in AWKWARD], ("text", "label", "", "")) + ",,,\n,,,\n",
        as_csv(NUMBERED, ("", "text", "label")),
        as_csv(NUMBERED, None),
        "sep=;\n" + as_csv(AWKWARD, delimiter=";"),
        "Reviews of March,\n,\n" + as_csv(AWKWARD),
        as_csv(AWKWARD[:9]) + "\ufeff" + as_csv(AWKWARD[9:]),
        "".join(json.dumps({"id": n, "label": y, "text": x}) + "\n" for n, x, y in NUMBERED),
        json.dumps([{"text": x, "label": y} for x, y in AWKWARD], indent=2),
        as_csv(AWKWARD, None).join(["sep=,\n", ""]),
        "sep=;\n" + as_csv(AWKWARD, ("Frage", "Klasse"), delimiter=";"),
        "Reviews of March,\n,\n" + as_csv(AWKWARD, ("Frage", "Klasse")),
        "Export, March\n\n" + as_csv(AWKWARD, ("Frage", "Klasse")),
        as_csv([(*row, "ok") for row in AWKWARD], ("Frage", "Klasse", "Notiz")),
        as_csv([*AWKWARD, ("Total", 98)]),
        as_csv([*NUMBERED, ("Total", "", "")], ("id", "text", "label")),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_every_way_to_write_a_table_gives_the_same_records(read, text):
    assert read(text) == AWKWARD


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_gives_the_encoding(read, encoding):
    assert read(as_csv(AWKWARD), saved_as=encoding) == AWKWARD
    assert read(as_csv(AWKWARD), saved_as=encoding, encoding="gbk") == AWKWARD


@pytest.mark.parametrize(
    ("encoding", "word"), [("gb18030", "很好看的电影"), ("cp1252", "déjà vu, très éé")]
)
def test_a_legacy_encoding_is_asked_for(read, encoding, word):
    rows = [*reviews(3000), (word, "pos")]  # Beyond the rows that the format is found from.
    with pytest.raises(UserError, match=rf"line 3002.*data\.encoding={encoding}"):
        read(as_csv(rows), saved_as=encoding)
    assert read(as_csv(rows), saved_as=encoding, encoding=encoding) == rows
    rows = [(word * 3, "pos"), *reviews(9)]
    assert read(as_csv(rows), saved_as="utf-8-sig", encoding=encoding) == rows


@pytest.mark.parametrize("line", ["{1} {0}\n", "__label__{1} {0}\n", "{0}\t{1}\n", "{1}\t{0}\n"])
def test_plain_lines_keep_their_commas_and_quotes(read, line):
    rows = [('"open', "pos"), ('shut"', "neg"), ('"both"', "pos"), ('a "b', "neg"), *PLAIN]
    assert read("".join(line.format(*row) for row in rows), "data.txt") == rows


def test_a_comma_in_every_text_is_not_taken_for_the_delimiter(read):
    rows = [(f"{text}, truly {at}", label) for at, (text, label) in enumerate(reviews(30))]
    assert read("".join(f"{label} {text}\n" for text, label in rows), "data.txt") == rows
    rows = [(f"well, {text}", label) for text, label in reviews(30)]
    text = "".join(f"{label} {text}\n" for text, label in rows)
    with pytest.raises(UserError, match=r"data\.delimiter"):
        read(text, "data.txt")
    assert read(text, "data.txt", delimiter="space") == rows


def test_a_semicolon_and_a_line_break_in_one_cell(read):
    rows = [*PLAIN, ("one\nline; two", "pos")]
    assert read(as_csv([row[::-1] for row in rows], ("label", "text"), delimiter=";")) == rows


def test_lone_quotes_in_both_texts_of_a_pair(read):
    rows = [*((text, text, label) for text, label in PLAIN), ('"one', 'two"', "pos")]
    text = "".join("\t".join(row) + "\n" for row in [("sentence1", "sentence2", "label"), *rows])
    assert read(text, "data.tsv") == rows


def test_gzip_and_parquet(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(as_csv(AWKWARD).encode()))
    table = pyarrow.table(list(zip(*NUMBERED, strict=True)), names=["idx", "sentence", "label"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    for name in ("a.csv.gz", "a.parquet"):
        assert [(r.text, r.label) for r in records(tmp_path / name)] == AWKWARD
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with pytest.raises(UserError, match=f"{name} cannot be read"):
            records(tmp_path / name)


cells = st.text('ab é,;|\t"\n\\', min_size=1, max_size=12).map(lambda text: f"{text}x".strip())


@given(st.lists(cells, min_size=1, max_size=8), st.sampled_from(",;"), st.booleans())
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, delimiter, label_first):
    rows = [(text, "pos") for text in texts]
    header, *body = [row[:: -1 if label_first else 1] for row in [("text", "label"), *rows]]
    path = write(
        tmp_path_factory.getbasetemp() / "any.csv", as_csv(body, header, delimiter=delimiter)
    )
    assert [(r.text, r.label) for r in records(path)] == rows


@pytest.mark.parametrize("names", [("sentence1", "sentence2"), ("premise", "hypothesis")])
def test_pairs_are_found_by_name(read, names):
    rows = [(text, text.upper(), label) for text, label in PLAIN]
    assert read(as_csv(rows, (*names, "label"))) == rows


def test_an_ambiguous_file_shows_its_columns_and_names_the_key(read):
    rows = [(at % 4 + 1, f"title {at} here", text) for at, (text, _) in enumerate(reviews(99))]
    with pytest.raises(UserError, match=r"(?s)1  \(no name\): 'title 0 here'.*data\.text_column"):
        read(as_csv(rows, None))
    assert read(as_csv(rows, None), text_column=1, pair_column=2)[0] == (*rows[0][1:], "1")

    text = as_csv([(*row, at % 3) for at, row in enumerate(PLAIN)], ("text", "mood", "stars"))
    with pytest.raises(UserError, match=r"(?s)mood.*stars.*data\.label_column"):
        read(text)
    with pytest.raises(UserError, match=r"data\.label_column=mod is not"):
        read(text, label_column="mod")
    assert read(text, label_column="mood") == read(text, label_column=1) == PLAIN

    text = as_csv(PLAIN, ("so so", "meh"))
    with pytest.raises(UserError, match=r"line 1 could be a header.*data\.header"):
        read(text)
    assert read(text, header=True) == read(text, header=False)[1:] == PLAIN

    text = "".join(f"{at}x{text}_!_{label}\n" for at, (text, label) in enumerate(reviews(30)))
    with pytest.raises(UserError, match=r"data\.delimiter"):
        read(text, "data.txt")
    assert len(read(text, "data.txt", delimiter="_!_")) == 30


def test_a_first_sample_with_an_odd_label_is_not_taken_for_a_header(read):
    rows = [
        ("今天的新闻标题很长很长", "n/a"),
        *((f"新闻标题第{at}条很长很长", str(at % 3)) for at in range(30)),
    ]
    with pytest.raises(UserError, match=r"data\.header"):
        read(as_csv(rows, None))
    assert read(as_csv(rows[1:], ("题目", "编码"))) == rows[1:]


def test_a_class_may_have_the_name_of_a_column(read):
    rows = [("a short one", "review"), ("hello there", "review"), *PLAIN]
    assert read(as_csv(rows, None)) == rows


def test_bad_rows_are_reported_by_line_and_swallow_no_others(tmp_path):
    bad = ',pos\nno label,\nunquoted, comma,pos\n"never closed,neg\nafter,pos\n"a, b",neg\n'
    found = records(write(tmp_path / "a.csv", as_csv(reviews(9)) + bad))[9:]
    assert [(r.line, r.problem or r.text) for r in found] == [
        (11, "it has no text"),
        (12, "it has no label"),
        (13, "it has 3 cells where other rows have 2"),
        (14, "a quote is never closed"),
        (15, "after"),
        (16, "a, b"),
    ]
    lines = ['{"text": "a", "label": 1.0}', '{"text": "b", "label": NaN}', '{"text": "c', "[1]"]
    lines += ['{"text": "d", "label": {"a": 1}}', '{"text": "\\ud83d", "label": 0}']
    found = records(write(tmp_path / "a.jsonl", "\n".join(lines)))
    assert (found[0].label, [bool(r.problem) for r in found]) == ("1", [False] + [True] * 5)


@pytest.mark.parametrize(
    "record", ["x" * 1_100_000 + ",pos\n", '"' + "on and on\n" * 110_000], ids=len
)
def test_a_huge_record_is_refused(read, record):
    with pytest.raises(UserError, match=r"line 96, starts a record of over 1,000,000"):
        read(as_csv(PLAIN) + record)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "holds no records"),
        ("PK\x03\x04", "is an archive"),
        ('[["a", 1]]', "neither an array of objects nor JSON Lines"),
    ],
)
def test_a_file_that_is_no_table_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)
