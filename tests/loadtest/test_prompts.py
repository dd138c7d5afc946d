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


@pytest.mark.parametrize("form", FORMS)
def test_json_is_json_in_a_text_file_too(tmp_path, form):
    assert read(tmp_path, FORMS[form], "prompts.txt") == read(tmp_path, CLEAN)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_strings_in_a_text_file_is_its_prompts(tmp_path, indent):
    array = json.dumps(["One", "Two"], indent=indent)
    assert read(tmp_path, array, "prompts.txt") == [Prompt("One"), Prompt("Two")]
    with pytest.raises(LoadTestError, match="begins like JSON is read as JSON"):
        read(tmp_path, array.replace('"Two"', '"T"wo"'), "prompts.txt")


@pytest.mark.parametrize(
    "first", ["{name}, hello", "{{ user }}", "[INST] Hi", "[1] A note", '"Hi"', '["b", "a"] sorted']
)
def test_a_text_may_begin_with_brackets_or_quotes(tmp_path, first):
    lines = [first, '{"a": 1}']
    assert read(tmp_path, "\n".join(lines), "prompts.txt") == list(map(Prompt, lines))


@pytest.mark.parametrize(
    "lines",
    [
        ["# How do I sort?", "// What is this?", '["x"]'],
        ["Translate this", '{"text": "hola"}'],
        ['["a", "b"]', "Sort this"],
    ],
)
def test_a_text_with_one_line_of_json_loses_no_prompt(tmp_path, lines):
    assert read(tmp_path, "\n".join(lines), "prompts.txt") == list(map(Prompt, lines))


def test_a_text_file_may_be_as_windows_saved_it(tmp_path):
    content = "Café “crème”\r\n5 €\r\n".encode("cp1252")
    assert read(tmp_path, content, "prompts.txt") == [Prompt("Café “crème”"), Prompt("5 €")]


def test_a_title_is_not_left_out_in_silence(tmp_path, caplog):
    read(tmp_path, FORMS["title"])
    assert "'Prompts for March' is taken for a title" in caplog.text


@pytest.mark.parametrize(
    "table",
    [
        '"id","prompt","max_tokens"\n"1","Yes, or no?",""\n"2","# Two\nlines",""\n',
        'March\n\nPrompt;Max Tokens\r\nYes, or no?;\r\n;\r\n"# Two\nlines"\r\n',
        'id, prompt\n1, "Yes, or no?"\n2, "# Two\nlines"',
        'text\nYes, or no?\n\n"# Two\nlines"',
    ],
)
def test_a_table_gives_its_column_of_prompts(tmp_path, table):
    assert read(tmp_path, table, "a.csv") == [Prompt("Yes, or no?"), Prompt("# Two\nlines")]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('"id","question"\n"1","Why?"', "no column named prompt"),
        ("id,question\n1,Why?", "a column named prompt"),
        ('prompt,max_tokens\n"a\nb",1\nc,0', "line 4: max_tokens is '0'"),
        ("id,prompt\n1,Yes, or no?", "line 2: it has 3 cells"),
        ('id,prompt\n1,"Open\n2,Next', "line 2: this is not CSV"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, table, message):
    with pytest.raises(LoadTestError, match=message):
        read(tmp_path, table, "a.csv")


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
        ('prompt": "x"}\n' + CLEAN, r"line 1: this is not JSON \(.*\)\.$"),
        ("of a record, 8}\n" + CLEAN, "line 1: this is not JSON"),
        ('One"\n"Two"', "line 1: this is not JSON"),
        ("{name}, hello", "line 1: .* Plain text needs a .txt file"),
    ],
)
def test_a_bad_record_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(LoadTestError, match=message):
        read(tmp_path, content)
