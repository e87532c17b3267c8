"""The words for the numbered answers of a `txt_*.json`."""

from collections.abc import Iterator, Mapping
from typing import Any

from uniloader.datasets.tsv.cells import examples
from uniloader.io.parsing.json_files import as_texts, field, id_field
from uniloader.utils.errors import DataError
from uniloader.utils.notes import note


class AnswerTable:
    """A document's `ans2label`, which maps answers to their numbers, or else its `vocab`, which lists them.

    A table that cannot be read is reported and left out, as tasks that take the numbers do without it.

    Args:
        document: The parsed file.
        location: The file, for messages.
    """

    def __init__(self, document: dict[str, Any], location: str) -> None:
        self._location, self._unnamed = location, list[str]()
        self._name = next((name for name in ("ans2label", "vocab") if document.get(name)), None)
        self._words: dict[str, list[str]] = {}
        try:
            entries = list(self._entries(document))
        except DataError as error:
            note(f"{error} Until then, no answer is looked up in {self._name}.", warn=True)
        else:
            for number, word in entries:
                self._words.setdefault(number, []).append(word)

    def answers(self, text: Mapping[str, Any], place: str) -> list[str] | None:
        """Return the answers of the item at `place`, given its `answer_text`, `answer` and `choices`."""
        if (text["answer_text"] or "").strip():
            return [text["answer_text"]]
        if text["answer"] is None or text["choices"]:
            return None
        if (words := self._words.get(str(text["answer"]))) is None:
            self._unnamed.append(f"{text['answer']} in {place}")
        return words

    def note_unnamed(self) -> None:
        """Say which of the numbers that were asked for have no word."""
        if self._unnamed:
            note(
                f"{len(self._unnamed):,} items of {self._location} have an answer that is only a number: "
                f'{examples(self._unnamed)}. For Vqa, give them an "answer_text", or add the numbers to '
                f"the file's {self._name or 'ans2label'}.",
                warn=self._name is not None,
            )

    def _entries(self, document: dict[str, Any]) -> Iterator[tuple[str, str]]:
        """Each number, as a text, with its word."""
        where = f"{self._location}, {self._name}"
        if self._name == "ans2label":
            numbers = field(document, self._name, dict, self._location)
            for word in as_texts(list(numbers), where):
                number = id_field(numbers, word, where).strip()
                if not number.removeprefix("-").isdecimal():
                    raise DataError(
                        f'{where}: "{word}" should be a number, not {number!r:.60}. Fix the entry.'
                    )
                yield number, word
        elif self._name == "vocab":
            for position, word in enumerate(field(document, self._name, list, self._location)):
                spelt = str(word) if type(word) is int else word
                yield str(position), as_texts([spelt], f"{where}[{position}]")[0]
