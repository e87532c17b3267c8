from rich.box import ASCII

from uniloader.utils.tables import format_table


def test_columns_are_aligned_by_their_width_on_screen():
    rows = [["Task", "n"], ["  日本", "1,000"], ["Total:", ""]]
    assert format_table(rows, "<>") == "Task        n\n  日本  1,000\nTotal:"


def test_text_is_never_markup_and_cannot_drive_a_terminal():
    assert format_table([["[bold]a[/] :smile:", "\x1b[2J"]], "<<") == "[bold]a[/] :smile:  \\x1b[2J"


def test_nothing_is_wrapped_or_cut_in_a_narrow_or_dumb_terminal(monkeypatch):
    for name, value in {"COLUMNS": "20", "TERM": "dumb", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    long = "word " * 100 + "end"
    assert format_table([[long, "1"]], "<>") == f"{long}  1"


def test_a_box_frames_the_heading_and_each_row():
    assert format_table([["[b]", "n"], ["a\nb", "10"]], "<>", ASCII).splitlines() == [
        "+----------+",
        "| [b] |  n |",
        "|-----+----|",
        "| a   | 10 |",
        "| b   |    |",
        "+----------+",
    ]


def test_no_rows_give_no_text():
    assert format_table([], "<>") == format_table([], "<>", ASCII) == ""
