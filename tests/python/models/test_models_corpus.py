"""Calibration data as people keep it."""

import codecs
import csv
import gzip
import io
import json
import logging

import numpy as np
import pytest
from PIL import ExifTags, Image

import spmul
import tiny_models as tiny
from spmul.models._corpus import Corpus, read_text
from spmul.models._data import image_batches

PROSE = ["The first text, with a comma.", 'Zweiter Text: „größer“ "quoted".']
TURNS = [{"role": "user", "content": "Who is there?"}, {"role": "assistant", "content": "It is I."}]
CHAT = "<user>Who is there?<assistant>It is I."
ROWS = [{"id": f"row {index}", "text": text} for index, text in enumerate(PROSE)]


def read(source, *, template=True, **options):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}" if template else None
    return read_text(source, tokenizer, split="train", tokens=None, **options)


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def table(rows, delimiter=","):
    writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


FILES = {
    "a.txt": "\n".join(PROSE).encode(),
    "windows.txt": codecs.BOM_UTF8 + "\r\n".join(PROSE).encode(),
    "gzipped, with no ending": gzip.compress("\n".join(PROSE).encode()),
    "a.jsonl": lines(ROWS),
    "windows.jsonl": codecs.BOM_UTF8 + lines(ROWS).replace(b"\n", b"\r\n") + b"\r\n",
    "a [1].jsonl": lines(ROWS),
    "a.jsonl.gz": gzip.compress(lines(ROWS)),
    "misnamed.txt": lines(ROWS),
    "a.json": json.dumps(ROWS, indent=2).encode(),
    "a.csv": table(ROWS),
    "EXCEL.CSV": codecs.BOM_UTF8 + table(ROWS, ";"),
    "a.tsv": table(ROWS, "\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_text(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == Corpus(PROSE)


def test_parquet_data_sets_and_lists(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    splits = datasets.DatasetDict(test=rows.select([0]), train=rows)
    for source in (
        tmp_path / "a.parquet",
        tmp_path / "saved",
        rows,
        splits,
        rows["text"],
        rows.to_pandas(),
        iter(PROSE),
    ):
        assert read(source) == Corpus(PROSE)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt_id": "f0e37e9f 7800", "prompt": "Who is there?", "messages": TURNS},
        {"conversations": [{"from": "human", "value": "Who is there?"}, {"from": "gpt", "value": "It is I."}]},
        {"instruction": "Who is there?", "input": "", "output": "It is I."},
        {"prompt": TURNS[:1], "chosen": TURNS, "rejected": TURNS[:1]},
        {"messages": json.dumps(TURNS)},
    ],
    ids=["messages", "ShareGPT", "Alpaca", "preferences", "JSON in a cell"],
)
def test_conversations_go_through_the_template(tmp_path, row):
    (tmp_path / "chat.jsonl").write_bytes(lines([row]))
    assert read(tmp_path / "chat.jsonl") == read([row]) == Corpus(conversations=[CHAT])
    assert read([row], template=False) == Corpus(["Who is there?\nIt is I."])


def test_a_doubt_is_refused_and_the_column_settles_it():
    rows = [{"id": 7, "title": "A short title", "body": "A longer body."}]
    with pytest.raises(spmul.ArgumentError, match=r"'title', 'body'.*--column"):
        read(rows)
    assert read(rows, column="body") == Corpus(["A longer body."])
    assert read(rows, column=["title", "body"]) == Corpus(["A short title\n\nA longer body."])
    for column, message in (("id", "holds no text"), ("bdy", "is not there")):
        with pytest.raises(spmul.ArgumentError, match=message):
            read(rows, column=column)
    with pytest.raises(spmul.ArgumentError, match="is prose"):
        read([{"key": "f0e37e9f7800"}])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.jsonl", lines(ROWS)[:-9], "cut.jsonl"),
        ("title.csv", b"Reviews of March\nreview,stars\nIt was good,5\nIt was not,1\n", "title above"),
        ("padded.csv", b"Reviews;\n\nreview;stars\nIt was good;5\nIt was not;1\n", "title above"),
        ("latin.csv", "text\ngrößer als".encode("latin-1"), "utf-8"),
        ("wide.txt", "some text".encode("utf-16-le"), "UTF-16"),
        ("a.parquet", b"some text", "a.parquet"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(spmul.FormatError, match=message):
        read(tmp_path / name)


def test_what_was_read_is_said(caplog):
    with caplog.at_level(logging.INFO, "spmul.models"):
        read(ROWS)
    assert caplog.messages == [f"Read 2 rows of the list (column 'text'), starting {PROSE[0]!r}."]


ASKED = {"instruction": "Who is there?", "input": "", "output": "It is I."}


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        ([{"title": "A title here", "messages": np.array(TURNS)}], CHAT),
        ([{"conversation": "conv_001", "text": "Some prose."}], "Some prose."),
        ([{"text": "doc_001", "body": "Some prose."}], "Some prose."),
        ([{"question": "One and one?", "answer": 2}], "<user>One and one?<assistant>2"),
        ([{"messages": TURNS[:1], "response": "It is I."}], CHAT),
        ([ASKED] * 101 + [ASKED | {"input": "Knock."}], "<user>Who is there?\n\nKnock.<assistant>It is I."),
    ],
)
def test_a_columns_name_alone_does_not_decide(rows, last):
    corpus = read(rows)
    assert (corpus.documents + corpus.conversations)[-1] == last


def test_rows_of_another_kind_further_on_are_refused():
    with pytest.raises(spmul.FormatError, match=r"row 121.*'messages'"):
        read(ROWS * 60 + [{"messages": TURNS}])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("one.json", json.dumps(TURNS).encode(), Corpus(conversations=[CHAT])),
        ("lists.txt", lines([TURNS, TURNS]), Corpus(conversations=[CHAT, CHAT])),
        ("array.txt", json.dumps(ROWS, indent=1).encode(), Corpus(PROSE)),
        ("commas.csv", b"Text\nwell, one\nwell, two\n", Corpus(["well, one", "well, two"])),
        ("one column.csv", b"text\nwell, this is it\n", Corpus(["well, this is it"])),
    ],
)
def test_files_that_could_be_misread(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == expected


def test_images_are_upright_and_come_from_all_over_their_folder(tmp_path):
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for shade in range(7):
        Image.new("L", (3, 2), shade).save(tmp_path / f"{shade}.png", exif=turned)
    (tmp_path / "._0.png").write_bytes(b"What macOS leaves beside a file")

    def processor(images, **_):
        return {"seen": [(image.size, image.getpixel((0, 0))[0]) for image in images]}

    batches = image_batches(tiny.make("vit"), processor, tmp_path, tokens=4 * 64)
    assert batches == [{"seen": [((2, 3), shade) for shade in (0, 1, 3, 5)]}]
