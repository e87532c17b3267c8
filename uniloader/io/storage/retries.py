"""Telling a missing file from a refusal and from an outage, and sitting the outage out."""

import logging
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from uniloader.io.storage import clients
from uniloader.io.storage.concurrency import abandoned, waiting
from uniloader.io.storage.errors import MissingFileError
from uniloader.io.storage.settings import storage_settings
from uniloader.utils.credentials import redact
from uniloader.utils.errors import ConfigError, ResourceError, UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")
Fault = Literal["missing", "refused", "outage", "misconfigured"]

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_WARNING_PERIOD = 30.0
_SETTLING_SECONDS = 5.0  # a store that is coming back may deny, for a moment, what it holds
_ATTEMPT_SECONDS = 120.0

# The libraries behind fsspec are optional, so their error classes are listed under their modules.
_REFUSALS = {
    "botocore.exceptions": (
        *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError"),
        *("UnknownCredentialError", "NoAuthTokenError", "TokenRetrievalError", "UnknownTokenProviderError"),
        *("SSOTokenLoadError", "UnauthorizedSSOTokenError", "LoginTokenLoadError"),
        "LoginAuthorizationCodeError",
    ),
    "paramiko": ("AuthenticationException",),
    "ssl": ("SSLCertVerificationError",),
    "urllib3.util.ssl_match_hostname": ("CertificateError",),
}
_MISCONFIGURATIONS = {"botocore.exceptions": ("ParamValidationError", "ProfileNotFound")}
_NETWORK_ERRORS = {
    "aiohttp": ("ClientError", "EofStream"),
    "aiohttp.http": ("HttpProcessingError",),
    "botocore.exceptions": ("BotoCoreError", "ClientError"),
    "botocore.parsers": ("ResponseParserError",),
    "http.client": ("HTTPException",),
    "paramiko": ("SSHException",),
    "requests": ("RequestException",),
    "urllib3.exceptions": ("HTTPError",),
}

_jitter = random.SystemRandom()  # the global generator belongs to the sample
_last_warning = -_WARNING_PERIOD


def request(location: str, ask: Callable[[Any, str], T]) -> T:
    """Call `ask(file system, path)` for a URL, and try again with growing pauses while the store is down.

    Raises:
        MissingFileError: The store has no such file.
        ConfigError: The URL or its profile is wrong.
        ResourceError: The store refuses access, or is still down after `STORAGE.PATIENCE`.
    """
    patience = storage_settings().patience
    started, pause = time.monotonic(), _FIRST_PAUSE
    was_down, answered_at = False, None
    while True:
        try:
            with waiting(patience + _ATTEMPT_SECONDS):
                return ask(*clients.client_for(location))
        except UserError:
            raise
        except Exception as error:
            # Only words leave this block: a chained error would carry the URL's credentials along.
            fault = _fault(error)
            reason = clients.scrub(f"{type(error).__name__}: {error}", location).rstrip(". ")
        now = time.monotonic()
        if fault == "outage":
            was_down, answered_at = True, None
            if now - started >= patience or abandoned():
                raise _error(fault, location, f"no answer for {now - started:.0f} s ({reason})")
            _warn(location, reason, patience)
        else:
            answered_at = answered_at or now
            if not was_down or now - answered_at >= _SETTLING_SECONDS:
                raise _error(fault, location, reason)
        with waiting():
            time.sleep(pause * _jitter.uniform(0.5, 1))
        pause = min(pause * 1.5, _LONGEST_PAUSE)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, botocore or a library that wraps them."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status := getattr(cause, "status", None), int):
            return status
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _fault(error: Exception) -> Fault:
    if (status := status_of(error)) is not None and status >= 300:
        if status in (404, 410, 414):
            return "missing"
        return "outage" if status >= 500 or status in (408, 429) else "refused"
    # fsspec reports a web server that is down as a missing file, so the first cause decides.
    *_, first = _causes(error)
    if isinstance(first, FileNotFoundError | IsADirectoryError | NotADirectoryError):
        return "missing"
    if isinstance(first, (PermissionError, *_loaded(_REFUSALS))):
        return "refused"
    if isinstance(first, (ValueError, TypeError, *_loaded(_MISCONFIGURATIONS))):
        return "misconfigured"
    from_network = any(isinstance(cause, _loaded(_NETWORK_ERRORS)) for cause in _causes(error))
    return "outage" if from_network or isinstance(error, OSError | EOFError) else "refused"


def _loaded(classes: Mapping[str, tuple[str, ...]]) -> tuple[type, ...]:
    """Those of the `classes` that this process has imported. No other can have been raised."""
    found = (getattr(sys.modules.get(module), name, None) for module in classes for name in classes[module])
    return tuple(filter(None, found))


def _error(fault: Fault, location: str, reason: str) -> UserError:
    if fault == "missing":
        return MissingFileError.at(location, "the store has no such file")
    start = f"cannot read {redact(location)}"
    if fault == "misconfigured":
        return ConfigError(f"{start}: {reason}. Check the URL, and its profile in STORAGE.PROFILES.")
    if fault == "refused":
        return ResourceError(
            f"{start}: access was refused ({reason}). "
            "Check the credentials, in STORAGE.PROFILES or the store's environment variables."
        )
    return ResourceError(f"{start}: {reason}. Check the store and its address, or raise STORAGE.PATIENCE.")


def _warn(location: str, reason: str, patience: float) -> None:
    global _last_warning
    if time.monotonic() - _last_warning >= _WARNING_PERIOD:
        _last_warning = time.monotonic()
        logger.warning("Cannot reach %s (%s). Trying for up to %g s.", redact(location), reason, patience)
