import pytest

from loadtest.config import load_settings
from loadtest.errors import LoadTestError
from loadtest.workloads import Lengths


def load(tmp_path, text, **flags):
    path = tmp_path / "load.yaml"
    path.write_bytes(text.encode())
    return load_settings(path, flags)


def test_a_file_is_read_as_windows_saves_it_and_flags_win(tmp_path):
    text = "\ufeffRate: [1, 2.5]\r\n\r\nmax-p99: 250 ms\r\nPrompt Tokens: 8-16\r\nchat: Yes\r\n"
    settings = load(tmp_path, text + "duration: 1m\r\nmodel: 1.10\r\n", duration="5")
    assert (settings.rate, settings.max_p99, settings.duration) == ((1, 2.5), 0.25, 5)
    assert (settings.prompt_tokens, settings.chat) == (Lengths(8, 16), True)
    assert settings.model == ("1.10",)


def test_paths_in_a_file_start_from_its_folder(tmp_path):
    settings = load(tmp_path, "images: photos\njson: '-'")
    assert (settings.images, str(settings.json_file)) == (tmp_path / "photos", "-")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate: 1\nconcurency: 4", "line 2: unknown .*'concurency'. Did you mean concurrency"),
        ("rate: 1\nRATE: 2", "line 2: rate is given twice"),
        ("rate: [1\nchat: no", "line 2: this is not valid YAML"),
        ("rate: []\nmax_p50: {a: 1}", "line 2: max_p50"),
        ("\nmax_p99: 500", "line 2: max_p99 '500': give its unit, as in 500ms or 500s"),
        ("max_errors: 0.01", "a count such as 0, or a share such as 0.5%"),
        ("max_errors:\nrate: 1", "line 1: max_errors has no value"),
        ("rate: .inf", "line 1: rate"),
        ("output_tokens: 9-3", "line 1: output_tokens '9-3': write a length"),
        ("sweep: true", "--sweep needs a latency objective"),
        ("time_scale: 2", "--time-scale needs --trace"),
        ("trace: a\nprompts: b", "--trace and --prompts cannot be used together"),
        ("key: [a, b]", "one for each --target"),
    ],
)
def test_a_bad_setting_says_where_and_why(tmp_path, text, message):
    with pytest.raises(LoadTestError, match=message):
        load(tmp_path, text)


def test_tls_files_turn_tls_on_for_a_bare_address():
    settings = load_settings(None, {"target": ["a:1,http://b"], "ca": "ca.pem"})
    assert settings.urls == ["grpcs://a:1", "http://b"]


def test_a_bad_key_is_not_shown():
    with pytest.raises(LoadTestError, match=r"^--key: a key is printable ASCII with no spaces"):
        load_settings(None, {"key": ["top secret"]})
