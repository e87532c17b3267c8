"""From a URL, perhaps with a profile's name before it, to this process's fsspec client."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from uniloader.io.storage.concurrency import RecentValues
from uniloader.io.storage.settings import storage_settings
from uniloader.utils.credentials import VARIABLE, is_secret_option, redact
from uniloader.utils.errors import ConfigError, suggest

_URL = re.compile(r"(?:([\w.-]+):)?(([A-Za-z][\w+.-]*)://.*)", re.DOTALL)
_S3 = ("s3", "s3a")
_WEB = ("http", "https")
_SILENCE_SECONDS = 30
_MAX_CLIENTS = 32

_clients: RecentValues[Any] = RecentValues(_MAX_CLIENTS)
# A forked child must not finalise its parent's clients, which would close connections that both hold.
_inherited: list[Any] = []
os.register_at_fork(after_in_child=lambda: _inherited.append(dict(vars(_clients))))


def _parts(location: str) -> tuple[str | None, str, str]:
    match = _URL.fullmatch(location)
    if match is None:
        raise ValueError(f"{location} is not a URL")
    return match[1], match[2], match[3].lower()


def is_web(location: str) -> bool:
    """Whether a URL's protocol is HTTP or HTTPS."""
    return _parts(location)[2] in _WEB


def is_s3(location: str) -> bool:
    """Whether a URL's protocol is S3."""
    return _parts(location)[2] in _S3


def client_for(location: str) -> tuple[Any, str]:
    """The file system that serves `location`, and the path to ask it for."""
    profile, url, protocol = _parts(location)
    options = _options(profile, protocol)
    host = "" if protocol in (*_S3, *_WEB) else url.split("/")[2]
    identity = (protocol, host, repr(options), repr(_aws_variables()))
    client = _clients.get(identity, lambda: _connect(location, url, protocol, options))
    return client, client._strip_protocol(url)


def scrub(text: str, location: str) -> str:
    """A client's or a server's message about `location`, without the secrets that it may echo."""
    profile, _, protocol = _parts(location)
    for secret in _secrets({**_options(profile, protocol), **_aws_variables()}):
        text = text.replace(secret, "***")
    return redact(text)


def _aws_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def _secrets(options: Mapping[str, Any], all_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        secret = all_secret or is_secret_option(name)
        if isinstance(value, Mapping):
            yield from _secrets(value, secret)
        elif secret and isinstance(value, str) and value:
            yield value


def _options(profile: str | None, protocol: str) -> dict[str, Any]:
    profiles = storage_settings().profiles
    if profile is not None and profile not in profiles:
        raise ConfigError(
            f"there is no storage profile {profile}. {suggest(profile, profiles)} "
            "Describe it under STORAGE.PROFILES."
        )
    return _as_arguments(profiles.get(profile or protocol, {}), profile or protocol)


def _as_arguments(value: Any, profile: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigError(f"the storage profile {profile} needs the variable {match[1]}. Export it.")
        return os.environ[match[1]]

    if isinstance(value, Mapping):
        return {key.lower() if key.isupper() else key: _as_arguments(v, profile) for key, v in value.items()}
    return VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _connect(location: str, url: str, protocol: str, options: dict[str, Any]) -> Any:
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        fix = "Run: pip install 'uniloader[s3]'" if protocol in (*_S3, *_WEB) else "Check the URL."
        raise ConfigError(f"cannot read {redact(location)}: {str(error).rstrip('.')}. {fix}") from None
    arguments = {"use_listings_cache": False, **kind._get_kwargs_from_urls(url), **options}
    if protocol in _S3:
        # Retrying is left to our caller, and one object takes one request.
        arguments["config_kwargs"] = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": storage_settings().concurrency,
            "read_timeout": _SILENCE_SECONDS,
            **options.get("config_kwargs", {}),
        }
        arguments.setdefault("max_concurrency", 1)
        arguments.update({name: str(options[name]) for name in ("key", "secret") if name in options})
    elif protocol in _WEB:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        arguments["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
    client = kind(skip_instance_cache=True, **arguments)
    if protocol in _S3:
        client.retries = 1
    return client
