"""Chats with tools and thinking, through templates that show more or less of them."""

from dataclasses import replace

import pytest

from quant.errors import InputError
from serve.tasks.chat.dialect import Dialect
from serve.tasks.chat.request import Chat, Message, Tool, ToolCall, ToolChoice
from serve.tasks.validation import InvalidField
from tests.serve.tasks.scripted import FORMATS, TEMPLATE, make_tokenizer

QUESTION = Message("user", "When?")
CALLS = [ToolCall("call_1", "now", '{"zone": "CET"}'), ToolCall("call_2", "now", "")]
HISTORY = [
    QUESTION,
    Message("assistant", reasoning="Hm", tool_calls=CALLS),
    Message("tool", "noon", tool_call_id="call_1"),
    Message("tool", "eleven", tool_call_id="call_2"),
]
LOOP = Chat(HISTORY, tools=[Tool("now", "Tells the time")], tool_choice=ToolChoice("required"))


def template(tools="", calls="", check="false"):
    """`calls` writes a message's, and `check` refuses a message."""
    return (
        f"{tools}{{% for m in messages %}}{{% if {check} %}}{{{{ raise_exception('No') }}}}"
        f"{{% endif %}}{{{{ m.role }}}}: {{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}|{{% endfor %}}"
    )


def each_call(text):
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{text}{{% endfor %}}"


def dialect(text, *settings, tool_template=None):
    return Dialect(make_tokenizer(text, tool_template), *settings)


LISTED = "{{ tools | tojson }}"
SHORT_IDS = "m.role == 'tool' and m.tool_call_id | length != 9"
FAMILIES = {
    "hermes": TEMPLATE,
    "llama": template(
        LISTED,
        each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        "m.tool_calls and m.tool_calls[1]",
    ),
    "mistral": template(LISTED, "[TOOL_CALLS]{{ m.tool_calls | tojson }}", SHORT_IDS),
    "mistral_args": template(
        LISTED, each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"), SHORT_IDS
    ),
    "granite": template("{% if tools %}<|start_of_role|>tools<>" + LISTED + "{% endif %}"),
    "phi": template("{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}{% endif %}"),
}
SMOL = template('{% if xml_tools %}{{ xml_tools }} Write <tool_call>{"name": ...}{% endif %}')


@pytest.mark.parametrize(("format", "text"), [*FAMILIES.items(), ("hermes", SMOL)], ids=range(7))
def test_each_format_is_found_and_nothing_of_a_tool_loop_is_lost(format, text):
    found = dialect(text)
    assert found.tool_format is FORMATS[format]
    prompt = found.render(LOOP)
    for wanted in "Tells the time", '{"zone": "CET"}', "{}", "tool: noon", "tool: eleven":
        assert wanted in prompt
    assert "You can call" not in prompt
    unoffered = found.render(replace(LOOP, tool_choice=ToolChoice("none")))
    assert "Tells the time" not in unoffered
    assert "CET" in unoffered


@pytest.mark.parametrize(
    ("text", "opening"),
    [
        (template(), "system: You can call these tools:"),
        (template(check="m.role == 'system'"), "user: You can call these tools:"),
        (template(LISTED, each_call("<tool_call><function={{ f.name }}>")), "nullsystem: You can"),
    ],
    ids=["no tools", "no system role", "another format"],
)
def test_without_a_known_format_tools_are_described_and_auto_is_refused(text, opening):
    plain = dialect(text)
    prompt = plain.render(LOOP)
    assert prompt.startswith(opening)
    assert prompt.endswith(
        'assistant: Calling now({"zone": "CET"})\nCalling now()|user: The tool now returned: noon\n'
        "The tool now returned: eleven\nUse this to answer my question.|"
    )
    auto = replace(LOOP, tool_choice=ToolChoice())
    with pytest.raises(InvalidField, match=r"tool_choice: cannot be .auto.*--tool-call-parser"):
        plain.syntax(auto, prompt, False)
    told = dialect(text, "hermes")
    assert told.syntax(auto, told.render(auto), False).format is FORMATS["hermes"]


def test_results_in_words_keep_the_turns_alternating_and_name_their_own_calls():
    again = Message("assistant", tool_calls=[ToolCall("call_1", "then", "")])
    chat = Chat([*HISTORY, again, HISTORY[2], Message("user", "Go on")])
    prompt = dialect(template(check="(m.role == 'user') != (loop.index0 % 2 == 0)")).render(chat)
    assert "user: The tool now returned: noon" in prompt
    assert prompt.endswith("|user: The tool then returned: noon\nGo on|")


def test_a_model_can_have_another_template_for_tools():
    hermes = dialect(template(), tool_template=TEMPLATE)
    assert hermes.render(LOOP).startswith("Tools: ")
    assert hermes.render(Chat([QUESTION])) == "user: When?|"
    assert '<tool_call>{"name": "now", "arguments": {"zone"' in hermes.render(Chat(HISTORY))


def test_a_broken_call_in_the_history_is_shown_as_it_was():
    broken = Message("assistant", tool_calls=[ToolCall("a", "now", "{zone")])
    assert "{zone" in dialect(TEMPLATE).render(Chat([QUESTION, broken]))


def test_thinking_goes_in_and_the_prompt_says_where_the_answer_begins():
    def start(chat, *settings):
        found = dialect(TEMPLATE, "auto", *settings)
        syntax = found.syntax(chat, found.render(chat), False)
        return syntax.thinking and ("inside" if syntax.is_thinking else "before")

    def begun(text):
        return Chat([QUESTION, Message("assistant", text)], continue_final_message=True)

    assert "<think>Hm</think>" in dialect(TEMPLATE).render(LOOP)
    assert "assistant: [THINK]Hm[/THINK]" in dialect(template("{# [/THINK] #}")).render(LOOP)
    assert start(Chat([QUESTION])) == "before"
    assert start(Chat([QUESTION], reasoning_effort="high")) == "inside"
    assert start(Chat([QUESTION]), "deepseek_r1") == start(begun("<think>So")) == "inside"
    assert start(Chat([QUESTION], reasoning_effort="none")) is None
    assert start(Chat([QUESTION]), "none") is start(begun("<think>So</think>It")) is None
    assert dialect(template()).thinking is None


def test_a_final_message_goes_on_as_its_template_would_have_it():
    chat = Chat([QUESTION, Message("assistant", "It is ")], continue_final_message=True)
    assert dialect(TEMPLATE).render(chat).endswith("assistant: It is ")
    assert dialect(template().replace("m.content", "m.content | trim")).render(chat)[-3:] == " is"
    with pytest.raises(InputError, match="leaves out"):
        dialect("{{ messages[0].content }}").render(chat)
