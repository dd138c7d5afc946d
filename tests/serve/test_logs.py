import json
import logging

from serve.logs import JsonFormatter, TextFormatter

RECORD = logging.makeLogRecord(
    {"msg": "slow", "levelname": "WARNING", "model": "vit", "request_id": "a\n12:00:00 \x1b[2J"}
)


def test_json_is_one_line_with_the_request_id():
    [line] = JsonFormatter().format(RECORD).splitlines()
    assert json.loads(line).items() >= {"model": "vit", "request_id": RECORD.request_id}.items()


def test_a_clients_text_cannot_pass_for_a_line_or_drive_the_terminal():
    first, second = TextFormatter().format(RECORD).splitlines()
    assert first.endswith("WARNING [vit] slow (request a")
    assert second == r"    12:00:00 \x1b[2J)"
