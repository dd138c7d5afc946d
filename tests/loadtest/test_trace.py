import pytest

from loadtest.errors import LoadTestError
from loadtest.inputs.trace import TraceRow, read_trace

ROWS = [TraceRow(0, 374, 44), TraceRow(1.5, 1396, 109), TraceRow(61.25, 91, 1)]
CLEAN = """\
timestamp,prompt_tokens,output_tokens
2024-03-04 18:15:46.0000000,374,44
2024-03-04 18:15:47.5000000,1396,109
2024-03-04 18:16:47.2500000,91,1
"""
SEMICOLONS = CLEAN.replace(",", ";")


def with_times(*times, header="timestamp"):
    rows = [f"{t};{r.prompt_tokens};{r.output_tokens}" for t, r in zip(times, ROWS, strict=True)]
    return "\n".join([f"{header};prompt_tokens;output_tokens", *rows])


def read(tmp_path, content):
    path = tmp_path / "trace.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


FORMS = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "title in cp1252": ("Requêtes, mars\n\n" + CLEAN).encode("cp1252"),
    "sep line and decimal commas": "sep=;\n" + SEMICOLONS.replace(".", ","),
    "other names": CLEAN.replace("prompt_", "Context").replace("output_", "GENERATED "),
    "blank rows": CLEAN.replace("\n", "\n,,\n \n"),
    "thousands": SEMICOLONS.replace("1396", "1.396").replace(";44", ";44,0"),
    "out of order": "\n".join(CLEAN.split("\n")[i] for i in (0, 3, 1, 2)),
    "one day, in either order": CLEAN.replace("2024-03-04", "04/03/2024"),
    "dotted date": CLEAN.replace("2024-03-04", "4.3.24"),
    "month name": SEMICOLONS.replace("2024-03-04", "Mar 4, 2024"),
    "day first over midnight": with_times(
        "12/03/2024 23:59:59", "13/03/2024 0:00:00.5", "13/03/2024 0:01:00.25"
    ),
    "month first over midnight": with_times(
        "3/12/2024 11:59:59 PM", "3/13/2024 12:00:00.5 AM", "3/13/2024 12:01:00.25 AM"
    ),
    "time zones": with_times(
        "2024-03-04T10:00:00Z", "2024-03-04T15:30:01.5+05:30", "2024-03-04 10:01:01.25 UTC"
    ),
    "seconds": with_times("10", "11,5", "71,25"),
    "milliseconds by name": with_times(0, 1500, 61250, header="Time (ms)"),
    "unix milliseconds": with_times(1709576146000, 1709576147500, 1709576207250),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_rows(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == ROWS


def test_round_thousands_are_not_taken_for_a_fraction(tmp_path):
    assert read(tmp_path, SEMICOLONS.replace("1396", "2.000"))[1].prompt_tokens == 2000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header"),
        (CLEAN.split("\n")[0], "a header and no requests"),
        (CLEAN.replace("output_tokens", "cost"), "line 1: .* no column named output_tokens"),
        ("time,input_len,prompt_len,output_len\n0,1,1,1", "columns 2 and 3 could each be"),
        (CLEAN.replace("1396", "-3"), "line 3: '-3' is not a count"),
        (CLEAN.replace("1396", "13.96"), "line 3: '13.96' is not a count"),
        (CLEAN.replace("1396", "1,396"), "line 3: it has 4 cells"),
        (CLEAN.replace("1396", ""), "line 3: it has no prompt_tokens"),
        ("time,input_len,output_len\n0,2.000,1", "line 2: .* in ones or in thousands"),
        (CLEAN + "Total,1861,154", "line 5: 'Total' is not a time"),
        (with_times("1/2/2024 9:00", "1/2/2024 9:30", "2/2/2024 9:00"), "line 4: .* month first"),
        (with_times("15:46.7", "15:47.5", "16:47.3"), "line 2: .* lost its hour"),
        (with_times("45355.7609", "45355.7610", "45355.7616"), "timestamp_days"),
        (with_times("0", "1.500", "61.250"), "line 3: .* fraction or thousands"),
        (with_times("0", "nan", "2"), "line 3: 'nan' is not a number"),
        (CLEAN.replace("47.5000000", "47.5Z"), "line 3: .* time zone"),
    ],
)
def test_a_doubtful_file_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(LoadTestError, match=message):
        read(tmp_path, content)
