import json

import pytest

from calib import DataOptions, InputError
from calib.decoding.passages import PassageReader
from calib.folders.layout import open_folder
from decoders import CONTEXT, WORDS, words, write_folder

CHAT = [{"role": "user", "content": "w1 w2 w3"}, {"role": "assistant", "content": "w4 w5"}]
RENDERED = "<s> <user> w1 w2 w3 </s> <assistant> w4 w5 </s>"


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "model")


def read(root, content, name="data.jsonl", **options):
    path = root.parent / name
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode())
    reader = PassageReader(open_folder(root), DataOptions(**options))
    return [" ".join(WORDS[token] for token in passage.tokens) for passage in reader.read(path)], reader.warnings


def test_text_is_cut_into_whole_chunks_that_each_begin_a_text(root):
    text = words(30).split()

    chunks, _ = read(root, b"\xef\xbb\xbf" + "\r\n".join(text).encode(), "data.txt", max_length=10)

    assert chunks == [" ".join(["<s>", *text[start : start + 9]]) for start in (0, 10, 20)]


def test_files_take_turns_and_short_ones_are_joined(root, tmp_path):
    (tmp_path / "texts").mkdir()
    for name, count in (("a", 3 * CONTEXT), ("b", CONTEXT), ("c", CONTEXT // 2), ("d", CONTEXT // 2)):
        (tmp_path / f"texts/{name}.txt").write_text(words(count))

    passages = PassageReader(open_folder(root), DataOptions()).read(tmp_path / "texts")

    assert [passage.name for passage in passages[:3]] == ["a.txt, chunk 1", "b.txt, chunk 1", "texts, chunk 1"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        CHAT,
        {"conversations": [{"from": "human", "value": "w1 w2 w3"}, {"from": "gpt", "value": "w4 w5"}]},
    ],
)
def test_conversations_go_through_the_template(row, root):
    assert read(root, [row])[0] == [RENDERED]


def test_lines_of_text_are_running_text(root):
    assert read(root, [{"text": "w1 w2 w3 w4"}, {"text": "w5 w6 w7"}], max_length=8)[0] == ["<s> w1 w2 w3 w4 w5 w6 w7"]


def test_a_template_file_wins_and_may_mark_what_is_generated(root):
    template = "{% for m in messages %}{%- generation %}{{ m.content }} {{ m.content }} {% endgeneration %}{% endfor %}"
    (root / "chat_template.jinja").write_text(template)

    assert read(root, [CHAT])[0] == ["w1 w2 w3 w1 w2 w3 w4 w5 w4 w5"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "is not JSON"),
        (b'{"question": "w1"}', "is neither a conversation nor a text"),
        (b'[{"role": "user"}]', "has a message without"),
        (b'[{"role": "robot", "content": "w1"}]', r"the model's chat template refuses .*no such role"),
    ],
)
def test_a_bad_line_is_named_or_skipped(line, message, root):
    content = json.dumps(CHAT).encode() + b"\n\n" + line

    with pytest.raises(InputError, match=rf"data.jsonl:3: {message}"):
        read(root, content)
    passages, warnings = read(root, content, skip_bad=True)

    assert passages == [RENDERED] and "Skipped 1 bad line" in warnings[0]


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ 'w1 ' * 10**9 }}", "{{ range(10**7) }}"],
)
def test_a_template_is_kept_in_its_sandbox(template, root):
    (root / "chat_template.jinja").write_text(template)

    with pytest.raises(
        InputError, match=r"chat_template\.jinja: the chat template does something that no template may"
    ):
        read(root, [CHAT], skip_bad=True)


def test_conversations_need_a_template(root):
    (root / "tokenizer_config.json").unlink()

    with pytest.raises(InputError, match="the model has no chat template"):
        read(root, [CHAT])
