"""Keeps web pages from using a server that has no key, through a visitor's browser.

A page can post to any address, but its browser names it in `Origin`. Or it can have its own domain
resolve to this machine (DNS rebinding), but then that domain is in `Host`.
"""

from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from lockstep.deployments.config import GatewayConfig

_LOCAL_DOMAINS = (".localhost", ".local", ".internal")  # nobody can register a name in these
_HTTP_PORT = 80


class _Site(NamedTuple):
    """A host's name, and its port if one was given."""

    name: str
    port: int | None

    @classmethod
    def of(cls, header: str) -> "_Site":
        """From `HOST[:PORT]` or an origin."""
        try:
            parts = urlsplit(header if "//" in header else f"//{header}")
            return cls((parts.hostname or "").removesuffix("."), parts.port)
        except ValueError:
            raise HTTPException(400, f"{header[:200]!r} is not a host") from None


def refuse_other_sites(headers: Headers, config: GatewayConfig) -> None:
    host = _Site.of(headers.get("host", ""))
    if not _is_our_host(host, headers, config):
        raise _refusal("to", headers["host"])
    is_listed = {"*", headers.get("origin")} & set(config.allowed_origins)
    if "origin" in headers and not (is_listed or _is_our_page(host, headers, config)):
        raise _refusal("from", headers["origin"])


def _is_our_host(host: _Site, headers: Headers, config: GatewayConfig) -> bool:
    if _is_local(host.name) or host.name in (config.host.lower(), *config.allowed_hosts):
        return True
    if config.allowed_hosts:
        return False
    # A page can pose as a proxy, but it cannot keep our port out of `Host`.
    is_forwarded = "x-forwarded-for" in headers or "forwarded" in headers
    is_proxied = is_forwarded and host.port is None and config.port != _HTTP_PORT
    return is_proxied or not config.is_loopback  # which was asked for, and has names we cannot know


def _is_our_page(host: _Site, headers: Headers, config: GatewayConfig) -> bool:
    """Whether `Origin` is this server. A proxy may have replaced `Host`, or dropped its port."""
    origin = _Site.of(headers["origin"])
    if headers.get("sec-fetch-site") == "same-origin" or origin.name in config.allowed_hosts:
        return True
    # Another site could add this header only after a preflight, which is refused.
    if forwarded := headers.get("x-forwarded-host"):
        host = _Site.of(forwarded.partition(",")[0].strip())
    return origin.name == host.name and host.port in (origin.port, None)


def _is_local(name: str) -> bool:
    """Whether public DNS has no say in where it leads."""
    with suppress(ValueError):
        ip_address(name)
        return True
    return "." not in name or name.endswith(_LOCAL_DOMAINS)


def _refusal(direction: str, site: str) -> HTTPException:
    return HTTPException(
        403,
        f"with no API key, this server takes no calls {direction} {site[:200]!r}: "
        "give it a key, or list that name in --allowed-hosts",
    )
