"""Where the server listens and pushes, and with which token. This does not import Flask."""

import errno
import ipaddress
import re
import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path

from ebpfprof.common.errors import UserError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 7878
PORTS_TRIED = 100
SHORTEST_TOKEN = 16
LONGEST_TOKEN = 512
# RFC 6750's alphabet for bearer tokens.
_TOKEN = re.compile(rb"[A-Za-z0-9._~+/-]+=*")
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]]*)):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class WebSettings:
    listen: str | None = None
    """`HOST:PORT`. None stands for the default port on loopback, or the next free one."""
    token_file: Path | None = None
    metrics_functions: int = 0
    """How many of the hottest functions `/metrics` may name."""


@dataclass(frozen=True)
class PushSettings:
    url: str = field(repr=False)
    tenant: str | None = None


@dataclass(frozen=True)
class Listener:
    """A listening socket, and what is needed to decide who may use it."""

    socket: socket.socket
    host: str
    """As the user wrote it."""
    settings: WebSettings
    token: str | None = field(repr=False)

    @property
    def port(self) -> int:
        return int(self.socket.getsockname()[1])

    @property
    def loopback(self) -> bool:
        return ip_address(self.socket.getsockname()[0]).is_loopback

    @property
    def url(self) -> str:
        """The address to print. It includes a generated token, which the user cannot know."""
        wildcard = ip_address(self.socket.getsockname()[0]).is_unspecified
        host = socket.gethostname() if wildcard else self.host
        url = f"http://[{host}]:{self.port}/" if ":" in host else f"http://{host}:{self.port}/"
        generated = self.token and self.settings.token_file is None
        return f"{url}?token={self.token}" if generated else url

    def close(self) -> None:
        self.socket.close()


def ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parse an address, and unwrap the `::ffff:a.b.c.d` of a dual-stack socket."""
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def bind(settings: WebSettings) -> Listener:
    """Read the token and take the port, both of which may need privileges."""
    token = _read_token(settings.token_file) if settings.token_file else None
    if settings.listen is None:
        host, listening = DEFAULT_HOST, _listen_on_free_port()
    else:
        host, port = _parse_address(settings.listen)
        try:
            listening = _listen(host, port)
        except (OSError, UnicodeError) as error:
            raise _explain(error, settings.listen, host) from None
    if token is None and not ip_address(listening.getsockname()[0]).is_loopback:
        token = secrets.token_urlsafe(24)
    return Listener(listening, host, settings, token)


def _parse_address(text: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or int(match["port"]) > 65535:
        raise UserError(
            f"--listen {text!r} is not HOST:PORT.",
            "Write it as 127.0.0.1:7878, [::1]:7878, or 0.0.0.0:7878 for every interface.",
        )
    return match["ipv6"] or match["host"] or "0.0.0.0", int(match["port"])


def _listen(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # IPv4 first: `localhost` often resolves to ::1 too, even where IPv6 is switched off.
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return socket.create_server(
        address, family=family, dualstack_ipv6=address[0] == "::" and socket.has_dualstack_ipv6()
    )


def _listen_on_free_port() -> socket.socket:
    for port in range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TRIED):
        try:
            return socket.create_server((DEFAULT_HOST, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise _explain(error, f"{DEFAULT_HOST}:{port}", DEFAULT_HOST) from None
    raise UserError(
        f"Ports {DEFAULT_PORT} to {DEFAULT_PORT + PORTS_TRIED - 1} are all in use.",
        "Choose another with --listen 127.0.0.1:PORT.",
    )


def _explain(error: OSError | UnicodeError, address: str, host: str) -> UserError:
    cause = f"Cannot listen on {address}"
    if isinstance(error, socket.gaierror | UnicodeError):
        return UserError(
            f"{cause}: the name {host!r} does not resolve.",
            "Give --listen an address of this host, such as 127.0.0.1:7878.",
        )
    if error.errno == errno.EADDRINUSE:
        return UserError(
            f"{cause}: the port is in use.",
            "Choose another port, or leave --listen out to take the next free one.",
        )
    if error.errno == errno.EACCES:
        return UserError(f"{cause}: permission denied.", "Choose a port above 1023.")
    return UserError(
        f"{cause}: this host has no such address.",
        "Give --listen one that `ip address` shows.",
    )


def _read_token(path: Path) -> str:
    remedy = f"Make one with: (umask 077; openssl rand -hex 24 > {path})"
    try:
        with path.open("rb") as file:
            token = file.read(2 * LONGEST_TOKEN).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise UserError(f"Cannot read the token file {path}: {error.strerror}.", remedy) from None
    if not (SHORTEST_TOKEN <= len(token) <= LONGEST_TOKEN and _TOKEN.fullmatch(token)):
        raise UserError(
            f"{path} must hold one token of {SHORTEST_TOKEN} to {LONGEST_TOKEN} letters, "
            "digits or ._~+/- signs.",
            remedy,
        )
    return token.decode("ascii")
