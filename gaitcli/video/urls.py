"""Parses camera, broker and server URLs into values that never print their secrets."""

import ipaddress
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from gaitcli.errors import UsageError

_VARIABLE_PATTERN = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
# RFC 3986, appendix B. Each component is escaped differently before `urlsplit` sees it.
_COMPONENTS_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(?:([^/?#]*)@)?([^/?#]*)([^?]*)(.*)", re.S)
_CREDENTIAL_PARAMETER_PATTERN = re.compile(r"(?i)/[^@]*(user|usr|login|pass|pwd|token|key|auth)\w*=[^/]*")
# An allow-list, because any other path may be a token (UniFi) or contain a password (XMEye).
_PUBLIC_PATH_PATTERN = re.compile(
    r"(?i)(?:[/_.-]|\d{1,3}(?!\d)|cam(?:era)?|ch(?:annels?)?|stream(?:ing)?|h26[45]|live|main|sub|media|video"
    r"|preview|realmonitor|mjpe?g|sdp|cgi)*+"
)


@dataclass(frozen=True, repr=False)
class SecretUrl:
    """A URL whose `str` and `repr` omit the user information, the query and any path that may be a secret."""

    _parts: SplitResult

    @property
    def scheme(self) -> str:
        """The scheme, in lower case."""
        return self._parts.scheme

    @property
    def host(self) -> str:
        """The host name or IP address, without brackets."""
        return self._parts.hostname or ""

    @property
    def port(self) -> int | None:
        """The port, if the URL has one."""
        return self._parts.port

    @property
    def user(self) -> str | None:
        """The decoded user name."""
        return self._parts.username and unquote(self._parts.username)

    @property
    def password(self) -> str | None:
        """The decoded password."""
        return self._parts.password and unquote(self._parts.password)

    @property
    def path(self) -> str:
        """The decoded path."""
        return unquote(self._parts.path)

    def reveal(self, with_credentials: bool = True) -> str:
        """Return the encoded URL for a client library, with the user information if `with_credentials`."""
        authority = self._parts.netloc if with_credentials else self._parts.netloc.rpartition("@")[2]
        return self._parts._replace(netloc=authority).geturl()

    def __repr__(self) -> str:
        path = self._parts.path if _PUBLIC_PATH_PATTERN.fullmatch(self._parts.path) else "/..."
        return f"{self.scheme}://{self._parts.netloc.rpartition('@')[2]}{path}"


def is_url(text: str) -> bool:
    """Return whether `text` starts like a URL, even with a mistyped `://` after a known scheme."""
    return bool(re.match(r"(?i)[a-z][a-z0-9+.-]+://|(rt[sm]p|http|mqtt)s?(:|//)", text))


def redact_url(text: str) -> str:
    """Return the URL `text` for display. Of an invalid or ambiguous URL, only the scheme is kept."""
    try:
        return str(SecretUrl(_split_url(text)))
    except UsageError:
        return re.sub(r"(?s)[:/].*", "://...", text)


def parse_url(text: str, schemes: Collection[str], parameter: str | None = None) -> SecretUrl:
    """Parse a URL, after replacing each `${NAME}` in it. The value may contain any character.

    Args:
        text: The URL.
        schemes: The accepted schemes.
        parameter: The parameter that provided `text`, for the error.

    Raises:
        UsageError: `text` is invalid or ambiguous, or a variable is not set. The message never quotes `text`.
    """
    try:
        parts = _split_url(expand_location(text))
        if parts.scheme not in schemes:
            raise UsageError(f"the URL's scheme must be one of {', '.join(schemes)}")
    except UsageError as error:
        raise UsageError(str(error), parameters=[parameter] if parameter else []) from None
    return SecretUrl(parts)


def expand_variables(text: str, safe: str | None = None) -> str:
    """Replace each `${NAME}` in `text`. Unless `safe` is None, percent-encode all but those characters.

    The value is the environment variable NAME, or else the content of the file that NAME_FILE names.

    Raises:
        UsageError: Neither variable is set, or the file is unreadable.
    """

    def substitute(match: re.Match[str]) -> str:
        value = _read_variable(match[1])
        return value if safe is None else quote(value, safe, errors="surrogateescape")

    return _VARIABLE_PATTERN.sub(substitute, text)


def expand_location(text: str) -> str:
    """Replace each `${NAME}` in the URL or path `text`, so that a value stays within its URL component."""
    if not (match := _COMPONENTS_PATTERN.fullmatch(text)):
        return expand_variables(text)
    scheme, userinfo, address, path, query = match.groups()
    prefix = "" if userinfo is None else expand_variables(userinfo, "") + "@"
    suffix = expand_variables(path, "/") + expand_variables(query, "")
    return f"{scheme}://{prefix}{expand_variables(address)}{suffix}"


def _read_variable(name: str) -> str:
    if name in os.environ:
        return os.environ[name]
    if not (path := os.environ.get(f"{name}_FILE")):
        raise UsageError(f"${{{name}}} has no value: set the environment variable {name} or {name}_FILE")
    try:
        return Path(path).read_text("utf-8-sig", "surrogateescape").removesuffix("\n")
    except OSError as error:
        raise UsageError(f"the file that {name}_FILE names is unreadable: {error.strerror}") from None


def _split_url(text: str) -> SplitResult:
    if not (match := _COMPONENTS_PATTERN.fullmatch(text.strip())):
        raise UsageError("a URL must have the form SCHEME://[USER:PASSWORD@]HOST[:PORT][/PATH]")
    scheme, userinfo, address, path, query = match.groups()
    resource = path + query
    if "@" in resource and not _is_address_certain(userinfo, address, resource):
        raise UsageError(
            "the URL's host is ambiguous, because an @ follows a /, ? or #; in a password write these as "
            "%2F, %3F and %23, or use ${NAME} and an environment variable; in a path write @ as %40"
        )
    if re.search(r"[\x00-\x1f\x7f]", resource):
        raise UsageError("the URL's path or query contains a control character")
    if not scheme.lower().startswith("rtsp"):  # only RTSP sends a literal # to the server
        resource = resource.replace("#", "%23")
    prefix = f"{quote(userinfo, '%:!$&()*+,;=', errors='surrogateescape')}@" if userinfo else ""
    try:
        parts = urlsplit(f"{scheme}://{prefix}{address}{resource}", allow_fragments=False)
        may_omit_host = parts.scheme in ("tcp", "udp")  # to listen on every interface
        if (parts.port and may_omit_host) or re.fullmatch(r"[\w.:%-]+", parts.hostname or ""):
            return parts
    except ValueError:
        pass
    raise UsageError("the URL's host or port is invalid")


def _is_address_certain(userinfo: str | None, address: str, resource: str) -> bool:
    """Return whether `address` is the host, rather than the start of credentials that end in `resource`."""
    if _CREDENTIAL_PARAMETER_PATTERN.fullmatch(resource):
        return True
    host = re.sub(r":\d+$", "", address).strip("[]").replace("localhost", "127.0.0.1")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return userinfo is None
