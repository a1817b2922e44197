from runner.reporting.table import Column, Table

COLUMNS = [
    Column("name", lambda row: row[0], left=True),
    Column("time", lambda row: row[1], "{:.1f} s".format),
    Column("never", lambda row: None, optional=True),
]
TABLE = Table(COLUMNS, [("[red]a|b\x1b[2J", 1.25), ("c", None)], "Title", ["A *note*."])


def test_the_terminal_shows_text_as_text_and_no_empty_optional_column(capsys):
    TABLE.show()
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] + lines[3:] == [["Title"], ["name", "time"], ["[red]a|b", "1.2", "s"], ["c"], ["A", "*note*."]]


def test_markdown_has_the_same_cells_escaped():
    assert TABLE.markdown().splitlines() == [
        *("### Title", "", "| name | time |", "| --- | ---: |"),
        *(r"| \[red\]a\|b | 1.2 s |", "| c |  |", "", r"A \*note\*."),
    ]


def test_the_page_and_wandb_get_the_values_too():
    assert TABLE.for_page()[1] == {
        "title": "time",
        "texts": ["1.2 s", ""],
        "values": [1.25, None],
        "numeric": True,
        "descending": False,
        "setting": False,
    }
    assert [row.get("time", "absent") for row in TABLE.records()] == [1.25, "absent"]
