"""Verifies servers' TLS certificates against the system's roots and the user's own `ca_file`.

A server that presents exactly one of the certificates in `ca_file` is accepted under any host name, because a
device's self-signed certificate rarely names the address that it has been given.
"""

import re
import socket
import ssl
from pathlib import Path
from typing import Any

import certifi
from urllib3.util.ssl_match_hostname import CertificateError, match_hostname

from gaitcli.errors import UsageError

_PEM_PATTERN = re.compile(f"{ssl.PEM_HEADER}.+?{ssl.PEM_FOOTER}", re.S)


class _PinningSocket(ssl.SSLSocket):
    """Checks the host name after the handshake, unless the certificate is pinned."""

    @property
    def is_pinned(self) -> bool:
        return self.getpeercert(binary_form=True) in getattr(self.context, "pinned_certificates", ())

    def do_handshake(self, block: bool = False) -> None:
        super().do_handshake(block)
        certificate: Any = self.getpeercert()
        try:
            if not self.is_pinned:
                match_hostname(certificate, self.server_hostname or "", hostname_checks_common_name=True)
        except CertificateError as mismatch:
            error = ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, str(mismatch))
            error.verify_message = str(mismatch)
            raise error from None


class _PinningContext(ssl.SSLContext):
    sslsocket_class = _PinningSocket
    pinned_certificates: list[bytes]

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        raise NotImplementedError("only wrap_socket checks the host name")


def create_ssl_context(ca_file: Path | None) -> ssl.SSLContext:
    """Return a context for blocking client sockets that trusts the system's roots and `ca_file`.

    With `ca_file`, the socket checks the host name itself, so urllib3 needs `assert_hostname=False`.

    Raises:
        UsageError: `ca_file` is unreadable or contains no PEM certificate.
    """
    if ca_file is None:
        return ssl.create_default_context(cafile=_get_system_ca_file())
    context = _create_pinning_context(ca_file)
    context.load_verify_locations(_get_system_ca_file())
    return context


def describe_certificate_error(error: ssl.SSLCertVerificationError) -> str:
    """Return the cause of `error` and its remedy."""
    return (
        f"the server's TLS certificate is not trusted ({error.verify_message}); "
        "to trust it, add it to the PEM file that ca_file names"
    )


def resolve_ffmpeg_tls_options(host: str, port: int, ca_file: Path | None, timeout: float) -> dict[str, str]:
    """Return the options with which FFmpeg verifies the server at `host` and `port`.

    FFmpeg reads only one CA file and reports any rejection as an I/O error. A trial handshake, which sends no
    credentials, therefore selects the file and finds the cause of a rejection. `timeout` is in seconds.

    Raises:
        ssl.SSLCertVerificationError: Neither `ca_file` nor the system's roots verify the certificate.
        OSError: The server is unreachable.
    """
    contexts: dict[str, ssl.SSLContext] = {str(ca_file): _create_pinning_context(ca_file)} if ca_file else {}
    contexts.setdefault(_get_system_ca_file(), create_ssl_context(None))
    errors = []
    for path, context in contexts.items():
        options = {"tls_verify": "1", "ca_file": path}
        try:
            with (
                socket.create_connection((host, port), timeout) as connection,
                context.wrap_socket(connection, server_hostname=host) as tls_socket,
            ):
                if isinstance(tls_socket, _PinningSocket) and tls_socket.is_pinned:
                    options["verifyhost"] = _get_certificate_name(tls_socket.getpeercert()) or host
        except ssl.SSLCertVerificationError as error:
            errors.append(error)
            continue
        except ssl.SSLError:
            pass  # FFmpeg's TLS library supports older protocol versions, and verifies for itself
        return options
    raise errors[0]


def _create_pinning_context(ca_file: Path) -> _PinningContext:
    context = _PinningContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a device's certificate is trusted without its CA
    try:
        certificates = _PEM_PATTERN.findall(ca_file.read_text("ascii", "ignore"))
        context.pinned_certificates = [ssl.PEM_cert_to_DER_cert(text) for text in certificates]
        context.load_verify_locations(cadata=b"".join(context.pinned_certificates))
    except (OSError, ValueError) as error:
        is_invalid = isinstance(error, ssl.SSLError | ValueError)
        cause = "it contains no valid PEM certificate" if is_invalid else getattr(error, "strerror", error)
        raise UsageError(f"ca_file {ca_file} cannot be used: {cause}", parameters=("ca_file",)) from None
    return context


def _get_system_ca_file() -> str:
    return ssl.get_default_verify_paths().cafile or certifi.where()


def _get_certificate_name(certificate: Any) -> str | None:
    """Return a host name or IP address for which the decoded `certificate` is valid."""
    fields = [
        *certificate.get("subjectAltName", ()),
        *(pair for rdn in certificate["subject"] for pair in rdn),
    ]
    return next((value for kind, value in fields if kind in ("DNS", "IP Address", "commonName")), None)
