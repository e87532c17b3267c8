"""Warnings about what may hold for every sample of a dataset."""

from uniloader.utils.logs import get_logger

logger = get_logger(__name__)

_given: set[str] = set()


def warn_of_first(kind: str, message: str) -> None:
    """Log `message` if it is this process's first of that `kind`."""
    if kind not in _given:
        _given.add(kind)
        logger.warning("%s Others like it are not listed.", message)


def warn_once(message: str) -> None:
    """Log `message` unless this process has done so."""
    if message not in _given:
        _given.add(message)
        logger.warning("%s", message)
