"""Keeping credentials out of whatever is shown or saved."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from uniloader.utils.errors import UserError

_SECRET_WORDS = "key|secret|token|passw|passphrase|credential|auth|sig(?!nature_version)|sas|cookie|policy"
_SECRET_OPTION = re.compile(f"{_SECRET_WORDS}|header|connection_string", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(
    rf"([?&][\w.-]*(?:{_SECRET_WORDS})[\w.-]*=)[^&\s'\"]*[^&\s'\":,.]", re.IGNORECASE
)
# In Azure's URLs, the part before the @ names a container.
_USER = re.compile(r"(?<!abfs)(?<!abfss)://[^/\s]+(?<!\.zip)(?<!\.tar)@")
VARIABLE = re.compile(r"\$\{(\w+)\}")


def redact(text: str) -> str:
    """Return `text` without the `user:password@` of its URLs, and with their signatures starred."""
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub(r"\1***", without_user(text))


def without_user(text: str) -> str:
    """Return `text` without the `user:password@` of its URLs."""
    return _USER.sub("://", text)


def is_secret_option(name: str) -> bool:
    """Return whether a storage option of this name may hold a credential."""
    return _SECRET_OPTION.search(name) is not None


def without_credentials(value: Any, in_storage: bool = False) -> Any:
    """Return a plain config tree with its URLs redacted, and without hub tokens or storage's secret options.

    An option that only names an environment variable, as `${NAME}`, is no secret.
    """
    if isinstance(value, Mapping):
        return {
            key: without_credentials(item, in_storage or key == "STORAGE")
            for key, item in value.items()
            if not (in_storage and is_secret_option(str(key)) and not _is_harmless(key, item))
            and not _is_hub_token(key, item)
        }
    if isinstance(value, list | tuple):
        return type(value)(without_credentials(item, in_storage) for item in value)
    return redact(value) if isinstance(value, str) else value


def _is_hub_token(key: str, value: Any) -> bool:
    return str(key).lower() == "token" and isinstance(value, str) and value.startswith("hf_")


def _is_harmless(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):  # a profile may have any name, and its options are judged one by one
        return str(key).lower() not in ("headers", "cookies", "token", "auth", "credential", "credentials")
    return isinstance(value, str) and VARIABLE.fullmatch(value) is not None


@contextmanager
def redacted_errors() -> Iterator[None]:
    """Take credentials out of the message of a `UserError` that leaves the block."""
    try:
        yield
    except UserError as error:
        if (message := redact(str(error))) == str(error):
            raise
        error.args = (message,)
        raise error from None
