"""What one parse has met and chosen, kept so that it is said once."""

from collections.abc import Callable, Iterable
from typing import Any

from uniloader.utils.notes import note, note_correction

COLUMNS_SHOWN = 40
_REMARKS_KEPT, _COLUMNS_KEPT, _FORMS_KEPT = 12, 256, 256


class Findings:
    """What the rows so far have shown. Those of several shards add up to what one pass over all would find.

    Args:
        earlier: Of the shards before, if they are known.

    Attributes:
        columns: Their columns, in order.
        found: Each (field, column) that the user has named, and some row has.
    """

    def __init__(self, earlier: "Findings | None" = None) -> None:
        self.columns: dict[str, None] = {}
        self.found: set[tuple[str, str]] = set()
        self._remarks: dict[tuple[Callable[[str], None], str], dict[str, str]] = {}
        self._earlier = earlier._verdicts if earlier else {}
        self._verdicts: dict[str, tuple[bool, bool]] = {}  # what these rows say, and what has been taken

    def add_columns(self, columns: Iterable[str]) -> None:
        """Remember a row's columns, for messages."""
        if len(self.columns) < _COLUMNS_KEPT:
            self.columns.update(dict.fromkeys(columns))

    def remark(self, say: Callable[[str], None], text: str, more: str = "", form: str = "") -> None:
        """Keep `text` for `say`, however many rows give cause. The latest new `form` adds its `more`."""
        if (say, text) in self._remarks or sum(by is say for by, _ in self._remarks) < _REMARKS_KEPT:
            (forms := self._remarks.setdefault((say, text), {})).setdefault(form, more)
            if len(forms) > _FORMS_KEPT:
                del forms[next(iter(forms))]

    def verdict(self, form: str, own: bool) -> bool:
        """What the first row of a `form` has settled for all. `own` is what the row at hand says."""
        return self._verdicts.setdefault(
            form, (own, self._earlier[form][1] if form in self._earlier else own)
        )[1]

    def say(self) -> None:
        """Make the remarks."""
        for (say, text), forms in self._remarks.items():
            say(text + next(reversed(forms.values())))

    def as_data(self) -> list[Any]:
        """JSON data for `add`."""
        remarks = [[_WAYS.index(say), text, forms] for (say, text), forms in self._remarks.items()]
        return [list(self.columns), sorted(self.found), remarks, self._verdicts]

    def agrees_with(self, data: list[Any]) -> bool:
        """Whether the rows that gave `data` were read as they would be after these."""
        return all(
            self._verdicts.get(form, (own, own))[1] == taken for form, (own, taken) in data[-1].items()
        )

    def add(self, data: list[Any]) -> None:
        """Take in the `as_data` of the next rows."""
        columns, found, remarks, verdicts = data
        self.add_columns(columns)
        self.found.update(map(tuple, found))
        for way, text, forms in remarks:
            for form, more in forms.items():
                self.remark(_WAYS[way], text, more, form)
        for form, (own, _) in verdicts.items():
            self.verdict(form, own)


def warn(text: str) -> None:
    """Make a note that is a warning."""
    note(text, warn=True)


_WAYS: tuple[Callable[[str], None], ...] = (note, warn, note_correction)


def shown(columns: Iterable[str]) -> str:
    """Columns as a message lists them."""
    listed = list(columns)
    more = f" and {len(listed) - COLUMNS_SHOWN:,} more" if len(listed) > COLUMNS_SHOWN else ""
    return ", ".join(column[:60] for column in listed[:COLUMNS_SHOWN]) + more
