import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calib.errors import InputError

ROWS = [[1.5, -2.0], [0.25, 1000.0], [3.0, 4.0]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "a,b,label\n1.5,-2,0\n0.25,1e3,2\n3,4,1\n"),
        ("t.CSV", "\ufeffa, b, Label\r\n1.5, -2, 0\r\n\r\n,,\r\n0.25, 1e3, 2\r\n3, 4, 1"),
        ("t.csv", "Export of 2024;;\n\na;label;b\n1,5;0;-2\n0,25;2;1000\n3;1;4\n"),
        ("t.csv", 'sep=,\n,"a","b","label",\n0,"1.5","-2","0",\n1,"0.25","1000","2.0",\n2,"3","4","1",\n'),
        ("t.csv", "a;b;label\n1.500;-2;0\n0.25;1000;2\n3;4.000;1\n"),
        ("t.tsv", "a\tb\tlabel\n1.5\t-2\t0\n0.25\t1000\t2\n3\t4\t1\n"),
        ("t.csv", 'x,label\n"[1.5, -2]",0\n"[0.25, 1000]",2\n"[3, 4]",1\n'),
        ("t.jsonl", '{"a":1.5,"b":-2,"label":0}\n\n{"b":1000,"a":0.25,"label":2}\n{"a":3,"b":4,"label":1}'),
        ("t.jsonl", '{"x":[1.5,-2],"label":0}\n{"x":[0.25,1000],"label":2}\n{"x":[3,4],"label":1}\n'),
    ],
)
def test_tables_as_people_save_them(name, text, model, put, load):
    dataset = load(put(name, text), model("float[N,2] x"))

    assert [sample.feed["x"][0].tolist() for sample in dataset] == ROWS
    assert [sample.label for sample in dataset] == [0, 2, 1]
    assert all("in the file's order: a, b." in warning for warning in dataset.warnings)


def test_the_order_of_features_is_said_unless_the_user_set_it(model, put, load):
    table, inputs = put("t.csv", "b,a\n2,1\n"), model("float[N,2] x")
    assumed, chosen = load(table, inputs), load(table, inputs, columns=("a", "b"))

    assert assumed.read(0).feed["x"].tolist() == [[2, 1]] and "in the file's order: b, a." in assumed.warnings[0]
    assert chosen.read(0).feed["x"].tolist() == [[1, 2]] and chosen.warnings == []


@pytest.mark.parametrize("top", ["", "My measurements\n"], ids=["bare", "title"])
def test_tables_without_column_names(top, model, put, load):
    dataset = load(put("t.csv", top + "1.5,-2.0\n0.25,1000\n3,4\n"), model("float[1,1,2] x"))

    assert [sample.feed["x"][0, 0].tolist() for sample in dataset] == ROWS
    assert dataset.names[0] == f"t.csv:{2 if top else 1}"


def test_parquet_with_a_column_for_each_input(model, folder, load):
    pq.write_table(pa.table({"id": [7, 8, 9], "x": ROWS, "n": [1, 2, 3], "s": ["a", "b", "c"]}), folder / "t.parquet")

    feed = load(folder, model("float[N,2] x, int64[N,1] n, string[N] s")).read(1).feed

    assert {name: array.tolist() for name, array in feed.items()} == {"x": [ROWS[1]], "n": [[2]], "s": ["b"]}


def test_columns_of_words_are_left_out_when_the_rest_fit(model, put, load):
    dataset = load(put("t.csv", "name,a,b,label\nx,1,2,2.0e+00\n"), model("float[N,2] x"))

    assert dataset.read(0).feed["x"].tolist() == [[1, 2]] and dataset.read(0).label == 2
    assert "hold no numbers: name" in dataset.warnings[0]


def test_columns_are_chosen_and_ordered_by_name(model, put, folder, load):
    put("1.csv", "id,a,b\nx,1,2\n")
    put("2.csv", "b,a,id\n4,3,y\n")

    dataset = load(folder, model("float[N,2] x"), columns=("b", "a"))

    assert [sample.feed["x"].tolist() for sample in dataset] == [[[2, 1]], [[4, 3]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,\n", r"t\.csv:3: the column 'b' is empty"),
        ("a,b\n1,2\n1,2\n3,4,5\n", r"t\.csv:4: has 3 cells"),
        ("a,b\n1,n/a\n", r"t\.csv:2: 'n/a' in the column 'b'"),
        ("1,n/a\n2,3\n", r"t\.csv:1: 'n/a'"),
        ("a;b\n1,234;2\n", "'1,234'.*not a plain number"),
        ("a;b\n1,5;2.000\n", "'2.000'.*decimal comma"),
        ("a,b\n1,nan\n", "NaN"),
        ("id,a,b\n1,2,3\n", r"3 feature columns \(id, a, b\)"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ('a,b\n1,"2\n3,4\n', r"t\.csv:2: has a stray or unclosed quote"),
        ("a,b\n1,2\n1,2\nend\n", r"t\.csv:4: has 1 cell,"),
        ("id,a,b\nx,1,2\nTotal,1,2\n", r"t\.csv:3: looks like a row of totals"),
        ("a;b\n1.000;2\n", "'1.000'.*If the mark is decimal"),
        ("0,1\n5,6\n", "may be a sample or pandas' column numbers"),
        ("a,b\n", "no samples"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("text\nhello\n", "--tokenizer"),
    ],
)
def test_a_bad_table_names_the_line_and_cause(text, message, model, put, load):
    with pytest.raises(InputError, match=message):
        list(load(put("t.csv", text), model("float[N,2] x")))


@pytest.fixture
def tokenizer(tmp_path):
    vocabulary = {
        word: index for index, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "b", '"', ",", "é"])
    }
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    settings = {
        "version": "1.0",
        "added_tokens": [{"id": 3, "content": "[PAD]", "special": True, **flags}],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.txt", '\ufeff"a, b\r\n\r\né b"\r\n'),
        ("t.csv", 'Reviews\nid,text\n1,"""a,\nb"\n2,"é b"""\n'),
        ("t.tsv", 'text\tid\n"a, b\t1\né b"\t2\n'),
        ("t.tsv", 'text\tid\n"""a, b"\t1\n"é b"""\t2\n'),
        ("t.jsonl", '{"text": "\\"a, b"}\n{"text": "é b\\""}\n'),
    ],
)
def test_text_from_lines_and_tables(name, text, model, put, load, tokenizer):
    dataset = load(put(name, text), model("int64[N,S] input_ids"), tokenizer=tokenizer)

    assert [sample.feed["input_ids"].tolist() for sample in dataset] == [[[1, 6, 4, 7, 5, 2]], [[1, 8, 5, 6, 2]]]


@pytest.mark.parametrize(("header", "columns"), [("q,r\n", ("q", "r")), ("", ("1", "2"))])
def test_pairs_are_padded_and_truncated_to_a_fixed_length(header, columns, model, put, load, tokenizer):
    path = model("int32[1,7] input_ids, float[1,7] attention_mask, int64[1,7] token_type_ids, int64[1,7] position_ids")
    table = put("t.csv", header + "a,b\na a a a a,b\n")

    short, long = load(table, path, tokenizer=tokenizer, text_columns=columns)

    assert {name: array[0].tolist() for name, array in short.feed.items()} == {
        "input_ids": [1, 4, 2, 5, 2, 3, 3],
        "attention_mask": [1, 1, 1, 1, 1, 0, 0],
        "token_type_ids": [0, 0, 0, 1, 1, 0, 0],
        "position_ids": [0, 1, 2, 3, 4, 5, 6],
    }
    assert short.feed["input_ids"].dtype == np.int32
    assert long.feed["input_ids"].tolist() == [[1, 4, 4, 4, 2, 5, 2]]


def test_long_text_is_cut(model, put, load, tokenizer):
    text, path = put("t.txt", "a " * 600), model("int64[N,S] input_ids")

    assert load(text, path, tokenizer=tokenizer).read(0).feed["input_ids"].shape == (1, 512)
    assert load(text, path, tokenizer=tokenizer, max_length=4).read(0).feed["input_ids"].tolist() == [[1, 4, 4, 2]]


def test_text_mistakes(model, put, load, tokenizer):
    table, path = put("t.csv", "review,stars\na,1\n"), model("int64[N,S] input_ids")

    with pytest.raises(InputError, match="--text-column with one of review, stars"):
        load(table, path, tokenizer=tokenizer)
    with pytest.raises(InputError, match="Did you mean 'review'"):
        load(table, path, tokenizer=tokenizer, text_columns=("reviews",))
    with pytest.raises(InputError, match=r"not a tokenizer\.json"):
        load(table, path, tokenizer=table)
    with pytest.raises(InputError, match="--input style=VALUE"):
        load(table, model("int64[N,S] input_ids, float[1] style"), tokenizer=tokenizer)


def test_a_string_input_takes_lines_as_they_are(model, put, load):
    dataset = load(put("t.txt", "one, two\n3\n"), model("string[N] x"))

    assert [sample.feed["x"].tolist() for sample in dataset] == [["one, two"], ["3"]]


@pytest.mark.parametrize(("limit", "length"), [(77, 77), (1024, 602), (1e30, 512)])
def test_the_length_limit_is_in_the_tokenizers_config(limit, length, model, put, load, tokenizer):
    tokenizer.with_name("tokenizer_config.json").write_text(json.dumps({"model_max_length": limit}))
    text, path = put("t.txt", "a " * 600), model("int64[N,S] input_ids")

    assert load(text, path, tokenizer=tokenizer).read(0).feed["input_ids"].shape == (1, length)
    assert load(text, path, tokenizer=tokenizer, max_length=4).read(0).feed["input_ids"].shape == (1, 4)


def test_lines_of_text_have_no_use_for_columns(model, put, load):
    assert {"columns", "text_columns"} <= load(put("t.txt", "a b\nc d\n"), model("string[1] x")).ignores
    assert "columns" not in load(put("t.txt", "1 2\n3 4\n"), model("float[N,2] x")).ignores
