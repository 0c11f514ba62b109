import pytest

from calib import InputError
from calib.folders.chat import ChatTemplate, messages_of

STRINGS = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
PARTS = "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"


def rendered(root, template, *turns):
    (root / "chat_template.jinja").write_text(template)
    return ChatTemplate(root).render("line", messages_of("line", list(turns)))


@pytest.mark.parametrize("template", [STRINGS, PARTS], ids=["strings", "parts"])
@pytest.mark.parametrize(
    "content",
    [
        "good day",
        [{"type": "text", "text": "good day"}],
        [{"type": "input_text", "text": "good"}, {"type": "text", "text": "day"}],
        ["good", "day"],
        {"type": "text", "text": "good day"},
    ],
)
def test_every_form_of_content_gives_the_same_text(content, template, tmp_path):
    assert rendered(tmp_path, template, {"role": "user", "content": content}) == "user: good day;"


@pytest.mark.parametrize("read", ["reasoning_content", "thinking"])
@pytest.mark.parametrize(
    "turn",
    [
        *(
            {"role": "assistant", "content": "yes", name: "hm"}
            for name in ("reasoning_content", "thinking", "reasoning")
        ),
        {"from": "gpt", "value": "yes", "reasoning_content": "hm"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "yes"}]},
    ],
)
def test_reasoning_reaches_the_template_under_the_name_that_it_reads(turn, read, tmp_path):
    assert rendered(tmp_path, f"{{{{ messages[0].{read} }}}} {{{{ messages[0].content }}}}", turn) == "hm yes"


def test_a_tool_call_has_a_table_of_arguments_and_its_answer_stays_as_it_is():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"a": 1}'}}]}
    answer = {"role": "tool", "content": [{"sum": 1}], "tool_calls": None}

    assert messages_of("line", [call, answer]) == [
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"a": 1}}}]},
        {"role": "tool", "content": [{"sum": 1}]},
    ]


def test_a_picture_is_refused():
    with pytest.raises(InputError, match=r"line: has a part that holds no text .*image_url"):
        messages_of("line", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}])
