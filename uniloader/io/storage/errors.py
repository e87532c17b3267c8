"""The errors that local files, archives and stores share."""

from uniloader.utils.credentials import redact
from uniloader.utils.errors import DataError, WrongPathError


class MissingFileError(WrongPathError):
    """Nothing is stored at a location."""

    @classmethod
    def at(cls, location: str, reason: str) -> "MissingFileError":
        """The error for `location`, without its credentials."""
        return cls(redact(f"cannot read {location}: {reason}. Check the path, and DATA_ROOT."))


def bad_file(location: str, problem: str) -> DataError:
    """The error for a `problem` with the file at `location`. Credentials are left out of both."""
    return DataError(f"{redact(location)}: {redact(problem)}")
