"""A list that grows for as long as a run lasts, in bounded memory."""

import bisect
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")

PAGE = 128


class _Page(NamedTuple):
    first_key: int
    descriptor: int
    offset: int
    size: int


class PagedList(Generic[T]):
    """Items in the order of their `key`. All but the latest lie in an unnamed temporary file, in pages."""

    def __init__(self, key: Callable[[T], int], items: Iterable[T] = ()) -> None:
        self._key = key
        self._pages: list[_Page] = []
        self._latest: list[T] = []
        self._loaded: tuple[_Page | None, list[T]] = None, []
        self._files: dict[int, IO[bytes]] = {}  # by process: a fork reads its parent's, but writes its own
        self[0:] = items

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._key, self[:])

    def __len__(self) -> int:
        return PAGE * len(self._pages) + len(self._latest)

    def __getitem__(self, index: Any) -> Any:
        numbers = range(len(self))[index]
        if isinstance(numbers, range):
            return [self[number] for number in numbers]
        page = min(numbers // PAGE, len(self._pages))
        return self._page(page)[numbers - PAGE * page]

    def __setitem__(self, tail: slice, items: Iterable[T]) -> None:
        """Replace all from `tail.start` on."""
        page = min(tail.start // PAGE, len(self._pages))
        self._latest = self._page(page)[: tail.start - PAGE * page]
        del self._pages[page:]
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        """Add an item, whose key is above all others."""
        if len(self._latest) == 2 * PAGE:
            page = self._write(self._latest[:PAGE])
            self._pages, self._latest = [*self._pages, page], self._latest[PAGE:]
        self._latest.append(item)

    def count_up_to(self, key: int) -> int:
        """Return how many items have this key or a lower one."""
        page = len(self._pages)
        if page and not (self._latest and self._key(self._latest[0]) <= key):
            page = max(0, bisect.bisect_right(self._pages, key, key=lambda page: page.first_key) - 1)
        return PAGE * page + bisect.bisect_right(self._page(page), key, key=self._key)

    def _page(self, number: int) -> list[T]:
        if number == len(self._pages):
            return self._latest
        if (page := self._pages[number]) != self._loaded[0]:
            # Without moving the file's position, which forks share.
            self._loaded = page, pickle.loads(os.pread(page.descriptor, page.size, page.offset))
        return self._loaded[1]

    def _write(self, items: list[T]) -> _Page:
        if (file := self._files.get(os.getpid())) is None:
            file = self._files[os.getpid()] = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
        offset, size = file.tell(), file.write(pickle.dumps(items))
        file.flush()
        return _Page(self._key(items[0]), file.fileno(), offset, size)
