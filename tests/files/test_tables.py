import codecs
import csv
import datetime
import gzip
import io
import json
import random
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from jaxinterp import InputError
from jaxinterp.files import tables
from jaxinterp.files.tables import read_rows

COLUMNS = ("prompt", "source_answer")
ROWS = [['Zo\u00eb said "hi",  twice; then ', " Tom"], ["one\ntwo", "007"], ["-5+3=", "NA"]]


def table(delimiter=",", header=COLUMNS, rows=ROWS, **options):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [header, *rows]
    )
    return buffer.getvalue()


def json_lines(keys=COLUMNS):
    return "".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in ROWS)


def json_array(**options):
    return json.dumps([dict(zip(COLUMNS, row, strict=True)) for row in ROWS], **options)


def workbook(*sheets, number_format=None, hidden=()):
    """An xlsx file. `number_format` is that of the last cell of each sheet."""
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"S{index}")
        sheet.sheet_state = "hidden" if index in hidden else "visible"
        for row in rows:
            sheet.append(row)
        if number_format:
            sheet.cell(sheet.max_row, sheet.max_column).number_format = number_format
    book.save(buffer)
    return buffer.getvalue()


def parquet_file(prompt, source_answer, **others):
    columns, buffer = {"prompt": prompt, "source_answer": source_answer} | others, io.BytesIO()
    parquet.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.csv", columns=COLUMNS):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [[row.cells[column] for column in columns] for row in read_rows(path, columns)]

    return read


FORMS = {
    "clean": table(),
    "byte-order mark": table().encode("utf-8-sig"),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "utf-16 from a spreadsheet": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + table().encode("utf-16-be"),
    "utf-32": table().encode("utf-32"),
    "bars": table("|"),
    "semicolons": table(";"),
    "sep line": "sep=;\n" + table(";"),
    "tabs": table("\t"),
    "header case and spacing": table(header=[" PROMPT ", "Source  Answer"]),
    "blank rows": "\n" + table(rows=[ROWS[0], [], ["", ""], *ROWS[1:]]) + "  \n\n",
    "title": 'Prompt\n"My prompts, version 2\n,,\n' + table(),
    "index and notes": table(header=["", *COLUMNS, "note"], rows=[[1, *r, "x"] for r in ROWS]),
    "trailing delimiters": table(header=[*COLUMNS, ""], rows=[[*r, ""] for r in ROWS]),
    "space before quotes": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "no final newline": table().rstrip("\n"),
    "joined files": table(rows=ROWS[:1]) + "\ufeff" + table(rows=ROWS[1:]),
    "json lines": json_lines(),
    "json lines from windows": ("\n" + json_lines()).replace("\n", "\r\n").encode("utf-16"),
    "json key case": json_lines(["Prompt", "sourceAnswer"]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_like_the_clean_file(read, form):
    assert read(FORMS[form]) == ROWS


FILES = {
    "indented.json": json_array(indent=4),
    "array.txt": json_array(),
    "from windows.json": json_array(indent=1).replace("\n", "\r\n").encode("utf-16"),
    "a.csv.gz": gzip.compress(table().encode("utf-8-sig")),
    "a.jsonl.gz": gzip.compress(json_lines().encode()),
    "A.JSON.GZ": gzip.compress(json_array().encode()),
    "a.parquet": parquet_file(*zip(*ROWS, strict=True), image=[b"\x89"] * 3),
    "a.parquet.gzip": parquet_file(*zip(*ROWS, strict=True)),
    "a.xlsx": workbook([COLUMNS, *ROWS]),
    "a title and notes.xlsx": workbook(
        [["Notes"]],
        [],
        [["My prompts"], [], [None, "Prompt", "Source answer"], []]
        + [[None, *row, datetime.date(2020, 1, 2)] for row in ROWS],
    ),
    "an old sheet.xlsx": workbook([COLUMNS, ["a", "b"]], [COLUMNS, *ROWS], hidden=[0]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_every_format_reads_like_the_csv_file(read, name):
    assert read(FILES[name], name) == ROWS


@pytest.mark.parametrize(
    ("value", "text"),
    [(7, "7"), (7.0, "7"), (0.1 + 0.2, "0.3"), (1e-7, "0.0000001"), (10**14, "100000000000000")],
)
def test_a_workbooks_number_is_the_digits_that_were_typed(read, value, text):
    assert read(workbook([COLUMNS, ["a", value]]), "a.xlsx") == [["a", text]]


@pytest.mark.parametrize(
    ("value", "number_format", "message", "by_value"),
    [
        (7, "000", "number 7, shown in the format '000'", "7"),
        (1250.5, "#,##0.00", "number 1250.5", "1250.5"),
        (0.5, "0%", "number 0.5", None),
        (datetime.date(2024, 1, 2), "d-mmm", "date or time 2024-01-02", None),
        (datetime.time(3, 4), None, "date or time 03:04", None),
        (True, None, "truth value True", None),
        ("#NAME?", None, "error #NAME", None),
        ("=-5+3", None, "formula =-5", None),
        (12345678901234567, None, "rounded number", None),
    ],
)
def test_a_cell_that_a_spreadsheet_respelt_is_refused(
    tmp_path, value, number_format, message, by_value
):
    path = tmp_path / "a.xlsx"
    path.write_bytes(workbook([COLUMNS, ["a", value]], number_format=number_format))
    with pytest.raises(InputError, match=f"sheet 'S0', row 2: source_answer is the {message}"):
        read_rows(path, COLUMNS)
    if by_value:
        assert read_rows(path, COLUMNS, by_value=bool)[0].cell("source_answer") == by_value
    else:
        with pytest.raises(InputError, match=message):
            read_rows(path, COLUMNS, by_value=bool)


def test_a_workbook_that_understates_its_size_loses_no_row(read):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(FILES["a.xlsx"])) as old, zipfile.ZipFile(buffer, "w") as new:
        assert b'"A1:B4"' in old.read("xl/worksheets/sheet1.xml")
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"A1:B4"', b'"A1:B2"'))
    assert read(buffer.getvalue(), "a.xlsx") == ROWS


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        (pa.array([2**60 + 1]), str(2**60 + 1)),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([2.0]), "2"),
        (pa.array([Decimal("1.50")]), "1.50"),
        (pa.array(["007"]).dictionary_encode(), "007"),
        (pa.array([[1, 2]]), [1, 2]),
    ],
)
def test_parquet_numbers_keep_their_value(read, column, cell):
    assert read(parquet_file(["a"], column), "a.parquet") == [["a", cell]]


def test_messages_keep_their_keys_and_numbers_in_json_and_parquet(read):
    call = {"role": "assistant", "content": "b", "tool_calls": [{"arguments": {"n": 3}}]}
    messages = [{"role": "user", "content": "a"}, call]
    assert read(parquet_file([messages], ["c"]), "a.parquet") == [[messages, "c"]]
    assert read(json.dumps({"prompt": messages, "source_answer": "c"})) == [[messages, "c"]]


BAD_FILES = {
    "json, item 2: There is no 'prompt'": json_array().replace('"one\\ntwo"', "null"),
    "json, item 1: The file must be one array of objects": '["a", "b"]',
    "json, line 5: Expecting ','": json_array(indent=0).replace("},", "}").replace("}\n", "}"),
    "json, the array: The key 'prompt' has two": json_array().replace("source_answer", "prompt"),
    "json has no rows": "[]",
    "gz is not a whole gzip file": FILES["a.csv.gz"][:-9],
    "csv.gz is not a whole gzip file": table(),
    "parquet, row 2: There is no 'source_answer'": parquet_file(["a", "b"], [1.0, float("nan")]),
    "parquet, row 1: source_answer must be text": parquet_file(["a"], [datetime.date.min]),
    "parquet, row 1: prompt must be text": parquet_file([[-1]], ["a"]),
    "parquet as Parquet": FILES["a.parquet"][:-9],
    "xlsx is not an xlsx workbook": table(),
    "xlsx has such a table on each of": workbook([COLUMNS, *ROWS], [COLUMNS, *ROWS]),
    "xlsx, sheet 'S0', row 3: There is no 'source_answer'": workbook([COLUMNS, ROWS[0], ["a"]]),
    "xlsx, line 1: There is no column 'prompt'": workbook([]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_of_another_format_is_refused_by_row(read, message):
    with pytest.raises(InputError, match=message):
        read(BAD_FILES[message], "a." + message.split()[0].rstrip(","))


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="larger than the limit"):
        read(gzip.compress(b"a" * 1001), "a.csv.gz")


def test_windows_1252_is_read_with_a_warning(read):
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read(table().encode("cp1252")) == ROWS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["\u00bd+\u00bc=", "\u00b2\u00f7\u00b0", "\x1b[2J", "\u306e"])
def test_text_that_is_unlike_prose_is_not_taken_for_another_encoding(read, text, encoding):
    assert read(table(rows=[[text, text]]).encode(encoding)) == [[text, text]]


def test_a_long_cell_is_read_and_the_csv_module_keeps_its_own_limit(read):
    limit = csv.field_size_limit()
    assert read(table(rows=[["a" * (limit + 1), "b"]])) == [["a" * (limit + 1), "b"]]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("row", ["a, b", '"a,c", b', "a , b"])
def test_a_space_that_could_belong_to_the_delimiter_or_the_cell_is_refused(read, row):
    with pytest.raises(InputError, match=r"line 3: .* in a file with a space after each ','"):
        read(f'prompt, source_answer\n"x", " y"\n{row}\n')


def test_a_space_is_kept_where_it_can_only_belong_to_the_cell(read):
    assert read("prompt,source_answer\na, b\n") == [["a", " b"]]
    assert read('prompt, source_answer\n"a, c", " b"\n') == [["a, c", " b"]]
    assert read("prompt, n, source_answer\na,1, b\n") == [["a", " b"]]


@pytest.mark.parametrize("form", [table, json_lines])
def test_a_no_break_space_is_kept_with_a_warning(read, form):
    with pytest.warns(UserWarning, match=r"line [12]: source_answer holds a no-break space"):
        assert read(form().replace(" Tom", "\u00a0Tom"))[0][1] == "\u00a0Tom"


def test_one_column_keeps_its_commas(read):
    assert read('prompt\na, b\n"c, d"\n', columns=["prompt"]) == [["a, b"], ["c, d"]]


def test_unquoted_tsv_keeps_its_quotes(read):
    assert read('prompt\tsource_answer\n"Hi," I said\tx\n') == [['"Hi," I said', "x"]]


def test_json_numbers_stay_as_written_and_lists_are_token_ids(read):
    text = '{"prompt": "a\u2028b", "source_answer": 1.50}\n{"prompt": [1, 2], "source_answer": 7}'
    assert read(text) == [["a\u2028b", "1.50"], [[1, 2], "7"]]


def test_random_tables_written_by_the_csv_module_come_back(read):
    rng = random.Random(0)
    for _ in range(200):
        rows = [
            ["".join(rng.sample('ab ,;""\n', 4)) + "x" for _ in COLUMNS]
            for _ in range(rng.randrange(1, 4))
        ]
        assert read(table(rng.choice(",;\t"), rows=rows)) == rows


GOOD = '{"prompt": "a", "source_answer": "b"}\n'
BAD = {
    "line 7: This is a Markdown code fence": "```csv\n" + table() + "```\n",
    "line 6: There are 3 cells": table() + "a,b,c\n",
    "line 6: There is no 'source_answer'": table() + "a\n",
    "line 2: A quoted cell is not closed": 'prompt,source_answer\n"a,b\nc,"d"\n',
    "line 2: A quote opens here": 'prompt\tsource_answer\n"a\tb\nc"\td\n',
    "line 1: Two columns": "prompt,Prompt,source_answer\na,b,c\n",
    "no column 'prompt'. If 'promt'": "promt,source_answer\na,b\n",
    "line 1: .*Found: 'a', 'b'. Wanted: 'prompt', 'source_answer'": "a,b\nc,d\n",
    "has no rows": "prompt,source_answer\n",
    "has no rows. Each needs": "",
    "is not text": b"\x1f\x8b\x81",
    "line 2 holds a zero byte": "prompt,source_answer\na\0,b\n",
    "UTF-16 with no byte-order mark": table().encode("utf-16-le"),
    "must end in .gz, .parquet or .xlsx": b"PK\x03\x04\x14\x00\x06\x00",
    "line 2: There are more than the limit of 1,000": "prompt,source_answer\na" + "," * 2000,
    "line 3: Expecting": GOOD + "\n" + GOOD[:-2],
    "line 2: The file must be one array": GOOD + "[1]",
    "line 2: There is no 'prompt'": GOOD + GOOD.replace('"a"', "null"),
    "line 1: prompt must be text": GOOD.replace('"a"', "true"),
    "line 1: prompt holds half": GOOD.replace('"a"', r'"\ud83d"'),
    "line 1: The key 'prompt' has two values": GOOD.replace("source_answer", "prompt"),
    "line 1: It nests": GOOD.replace('"a"', "[" * 40 + "]" * 40),
    "line 2: It nests": GOOD + "[" * 100_000,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_by_line(read, message):
    with pytest.raises(InputError, match=message):
        read(BAD[message])


def test_size_limits(read, tmp_path):
    with pytest.raises(InputError, match="limit of 2,000,000 lines"):
        read("\n" * (tables.MAX_LINES + 1))
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 200 MB"):
        read_rows(tmp_path / "big.csv", COLUMNS)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="no file"):
        read_rows(tmp_path / "absent.csv", COLUMNS)
    with pytest.raises(InputError, match="Cannot read"):
        read_rows(tmp_path, COLUMNS)


def test_a_json_cell_holds_a_list_of_messages(tmp_path):
    path = tmp_path / "chat.jsonl"
    path.write_text('{"prompt": [{"role": "user", "content": 1.50, "name": "a"}]}')
    [row] = read_rows(path, ["prompt"])
    assert row.cell("prompt") == [{"role": "user", "content": "1.50", "name": "a"}]
    for cell, problem in [
        ('[{"role": "user"}]', "no text for 'content' in message 0"),
        ('[{"role": "user", "content": "a"}, 7]', "no text for 'role' in message 1"),
        ('[{"role": "user", "content": "\\ud800"}]', "surrogate"),
    ]:
        path.write_text(f'\n{{"prompt": {cell}}}')
        with pytest.raises(InputError, match=f"line 2: prompt .*{problem}"):
            read_rows(path, ["prompt"])
