import json

import pytest

from loadtest.errors import LoadTestError
from loadtest.inputs.prompts import Prompt, read_prompts
from loadtest.requests import Message

TEXT = "Café\u2028# [two]\nlines"
RECORDS = [
    {"id": 1, "prompt": TEXT, "max_tokens": 8},
    {"messages": [{"role": "user", "content": "Hi"}]},
]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

FORMS = {
    "clean": CLEAN,
    "bom, crlf and blank lines": CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "title": "Prompts for March\n\n" + CLEAN,
    "array": json.dumps(RECORDS, indent=2),
    "other case": CLEAN.replace("prompt", "Prompt").replace('max_tokens": 8', 'MaxTokens": "8"'),
    "text parts": CLEAN.replace('"Hi"', '[{"type": "text", "text": "Hi"}]'),
}


def read(tmp_path, content, name="prompts.jsonl"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(path)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_prompts(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == [Prompt(TEXT, 8), Prompt((Message("user", "Hi"),))]


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    assert read(tmp_path, "One\r\n\r\n# Two\r\n", "prompts.TXT") == [Prompt("One"), Prompt("# Two")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "holds no prompts"),
        (CLEAN + "{'prompt': 'x'}", "line 3: this is not JSON"),
        (CLEAN + '{"promt": "x"}', "line 3: unknown key 'promt'. Did you mean 'prompt'"),
        (CLEAN + '{"prompt": "x", "max_token": 1}', "line 3: .* Did you mean 'max_tokens'"),
        (CLEAN + '{"prompt": "x", "max_tokens": 0}', "line 3: max_tokens is 0"),
        (CLEAN + '{"prompt": ""}', 'line 3: a record needs "prompt"'),
        (CLEAN + '{"messages": [{"role": "user"}]}', "line 3: each message needs"),
        (CLEAN + r'"\ud83d"', "line 3: .* half of a character"),
        ('"a"\n"é"'.encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_a_bad_record_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(LoadTestError, match=message):
        read(tmp_path, content)
