"""Finding the images of any test set in any training data."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from uniloader.datasets.base import fingerprint_of
from uniloader.datasets.wrappers.exclusion import Excluding, Exclusion
from uniloader.inspection.check.report import Finding
from uniloader.inspection.check.scan import Seen, Source, scan
from uniloader.inspection.check.similarity import HashIndex, Signature, look_alike
from uniloader.loader.workers.pool import PoolOptions

_Matches = dict[int, str]
"""For a training record: the row of each test image that it matches, and the kind of match."""

_MOST_PAIRS = 8  # per training record, or a placeholder image would pair all with all
_WORDS = {"identity": "is the image of", "content": "has the pixels of", "perceptual": "looks the same as"}


class LeakSearch:
    """Finds test images in training data. Add all test records first; only their signatures are kept."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._images: list[tuple[Source, Seen]] = []
        self._by_identity: defaultdict[int | None, list[int]] = defaultdict(list)
        self._by_content: defaultdict[bytes, list[int]] = defaultdict(list)
        self._signatures: list[Signature] = []
        self._index: HashIndex | None = None
        self._identities: defaultdict[Source, array[int]] = defaultdict(lambda: array("q"))
        self._leaked: defaultdict[Source, dict[int, str]] = defaultdict(dict)
        self._leaked_identities: dict[int, _Matches] = {}

    def add(self, source: Source, chunk: Sequence[Seen]) -> None:
        """Take the next records of a dataset. Every record must come, and in order."""
        images = [image for seen in chunk for image in _distinct_images(seen)]
        if source.stage == "test":
            for seen in images:
                self._add_test_image(source, seen)
            return
        self._identities[source].extend(-1 if seen.identity is None else seen.identity for seen in chunk)
        similar = self._similar(images)
        for number, seen in enumerate(images):
            same_pixels = self._by_content.get(seen.signature.content, []) if seen.signature else []
            candidates = self._by_identity.get(seen.identity, []), same_pixels, similar[number]
            matches: _Matches = {}
            for how, rows in zip(_WORDS, candidates, strict=True):
                for row in rows[:_MOST_PAIRS]:
                    matches.setdefault(row, how)
            self._note(source, seen, matches)

    def conclude(self, options: PoolOptions) -> None:
        """Add the records that have a leaked image's identity but not its pixels. They are read again."""
        known, others = list(self._leaked_identities), {}
        for source, identities in self._identities.items():
            sharing = np.flatnonzero(np.isin(identities, known)).tolist()
            others[source] = [index for index in sharing if index not in self._leaked[source]]
        for source, chunk in scan(options, others):
            for seen in chunk:
                self._note(source, seen, self._leaked_identities[self._identities[source][seen.index]])

    def exclusions(self, sources: Iterable[Source]) -> list[Exclusion]:
        """Return what to leave out of each training dataset: its leaks, and what the config excludes."""
        exclusions = []
        for source in (source for source in sources if source.stage == "train"):
            dataset, records = source.dataset, self._leaked[source]
            if isinstance(dataset, Excluding):
                records = dataset.records | {dataset.locate(index)[1]: key for index, key in records.items()}
                dataset = dataset.dataset
            exclusions.append(Exclusion(source.names, fingerprint_of(dataset), sorted(records.items())))
        return exclusions

    def _add_test_image(self, source: Source, seen: Seen) -> None:
        if seen.identity is None and seen.signature is None:
            return
        content = seen.signature.content if seen.signature else None
        for test_set, other in (self._images[row] for row in self._by_identity.get(seen.identity, ())):
            if test_set is source and content == (other.signature.content if other.signature else None):
                return  # a further record of one image
        if seen.identity is not None:
            self._by_identity[seen.identity].append(len(self._images))
        if seen.signature is not None:
            if seen.signature.bits is not None and content not in self._by_content:
                self._signatures.append(seen.signature)
            self._by_content[seen.signature.content].append(len(self._images))
        self._images.append((source, seen))

    def _similar(self, images: Sequence[Seen]) -> defaultdict[int, list[int]]:
        if self._index is None:
            self._index = HashIndex([signature.bits or 0 for signature in self._signatures])
        hashed = [
            (n, s.signature) for n, s in enumerate(images) if s.signature and s.signature.bits is not None
        ]
        similar: defaultdict[int, list[int]] = defaultdict(list)
        for query, row in self._index.near([signature.bits or 0 for _, signature in hashed]).tolist():
            (number, signature), test = hashed[query], self._signatures[row]
            if look_alike(test.thumbnail, signature.thumbnail):
                similar[number] += self._by_content[test.content]
        return similar

    def _note(self, source: Source, seen: Seen, matches: _Matches) -> None:
        if not matches or seen.key is None:
            return
        self._leaked[source][seen.index] = seen.key
        if seen.identity is not None:
            self._leaked_identities.setdefault(seen.identity, matches)
        for row, how in list(matches.items())[:_MOST_PAIRS]:
            test_set, test = self._images[row]
            message = f"it {_WORDS[how]} the key {test.key} of the test set {test_set.name}"
            message += f" ({test.file})." if test.file else "."
            details = {
                "match": how,
                "evaluation_key": test.key,
                "evaluation_dataset": test_set.name,
                "evaluation_tasks": list(test_set.tasks),
                "evaluation_file": test.file,
            }
            self.findings.append(source.finding("leak", message, details=details, **seen.place))


def _distinct_images(record: Seen) -> Iterable[Seen]:
    """A conversation lists a file as often as it shows it."""
    images = record, *record.others
    return {(seen.file, seen.signature and seen.signature.content): seen for seen in images}.values()
