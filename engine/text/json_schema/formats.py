"""A pattern for each `format` of a string.

Each admits what the format's standard, Pydantic and Zod all accept, which may be less than any one
of them does. llguidance's own admit 29 February of any year, leap seconds and hosts that no parser
takes.
"""

_HEX = "[0-9a-fA-F]"

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"

_COUNT = r"\d{1,5}"  # with more digits, a duration can overflow Python's
_SECONDS = r"\d{1,9}S"
_HOURS = f"T({_COUNT}H({_COUNT}M({_SECONDS})?)?|{_COUNT}M({_SECONDS})?|{_SECONDS})"
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV4_PREFIX = r"(3[0-2]|[12]?\d)"
_IPV6_PREFIX = r"(12[0-8]|1[01]\d|[1-9]?\d)"

_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,62}"
_TOP_LABEL = "[a-zA-Z](-?[a-zA-Z0-9]){0,62}"  # a URL parser takes a number for an address
_HOSTNAME = rf"({_LABEL}\.)*{_TOP_LABEL}"
_EMAIL = rf"[\w+-]+([.'][\w+-]+)*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"

_PORT = r"(6553[0-5]|655[0-2]\d|65[0-4]\d\d|6[0-4]\d{3}|[1-5]\d{4}|[1-9]\d{0,3})"
_IN_SEGMENT = rf"([\w.~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = f"(/{_IN_SEGMENT}*)*"
_QUERY = rf"(\?({_IN_SEGMENT}|[/?])*)?(#({_IN_SEGMENT}|[/?])*)?"
_SCHEME = "[a-z][a-z0-9+.-]"


def _any_of(*patterns: str) -> str:
    return f"({'|'.join(patterns)})"


def _groups(least: int, most: int) -> str:
    """Of an IPv6 address, with colons between them."""
    some = f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" if most else ""
    return some + "?" * (most > least == 0)


def _ipv4_network(prefix: int) -> str:
    """Its bits after the prefix are zero."""
    steps = (2 ** min(max(end - prefix, 0), 8) for end in (8, 16, 24, 32))
    octets = (_OCTET if step == 1 else _any_of(*map(str, range(0, 256, step))) for step in steps)
    return r"\.".join(octets) + f"/{prefix}"


def _ipv6_network(groups: int) -> str:
    """Its prefix covers every group that is written."""
    return f"{_groups(groups, groups)}::/{_any_of(*map(str, range(16 * groups, 129)))}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    """Padded, and with no stray bits in its last digit."""
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV6 = _any_of(_groups(8, 8), *(f"{_groups(n, n)}::{_groups(0, 7 - n)}" for n in range(8)))
_IPV4_NETWORK = _any_of(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _any_of(*map(_ipv6_network, range(8)))
_AFTER_SCHEME = (
    rf"://([\w.~-]+(:[\w.~-]+)?@)?({_HOSTNAME}|{_IPV4}|\[{_IPV6}\])(:{_PORT})?{_PATH}{_QUERY}"
)
_URI = _any_of(
    f"{_SCHEME}+{_AFTER_SCHEME}",
    f"{_SCHEME}{{2,}}:{_IN_SEGMENT}+{_PATH}{_QUERY}",
    f"file://{_PATH}",
)
_URI_REFERENCE = _any_of(_URI, rf"([\w.~-]+{_PATH}|/({_IN_SEGMENT}+{_PATH})?)?{_QUERY}")

STANDARD = {
    "date": _DATE,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_COUNT}W)",
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-email": _EMAIL,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "iri": _URI,
    "iri-reference": _URI_REFERENCE,
    "json-pointer": "(/([^/~]|~[01])*)*",
    "time": _TIME,
    "uri": _URI,
    "uri-reference": _URI_REFERENCE,
    "uuid": _uuid(_HEX, _HEX),
}
_FORMATS = STANDARD | {
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "ipv4interface": f"{_IPV4}/{_IPV4_PREFIX}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6interface": f"{_IPV6}/{_IPV6_PREFIX}",
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": _any_of(_IPV4, _IPV6),
    "ipvanyinterface": _any_of(f"{_IPV4}/{_IPV4_PREFIX}", f"{_IPV6}/{_IPV6_PREFIX}"),
    "ipvanynetwork": _any_of(_IPV4_NETWORK, _IPV6_NETWORK),
    "multi-host-uri": f"{_SCHEME}+{_AFTER_SCHEME}",
    "name-email": rf"{_EMAIL}|\w+( \w+)* <{_EMAIL}>",
    "url": _URI,
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
}
ANY_TEXT = frozenset({"binary", "directory-path", "file-path", "password", "path", "unknown"})

_HTTP_URL_LENGTH = 2083  # all that tells Pydantic's HttpUrl from its AnyUrl


def format_pattern(name: str, max_length: int | None = None) -> str | None:
    """Anchored at both ends. None if the format is unknown, or any text will do."""
    if name == "uri" and max_length == _HTTP_URL_LENGTH:
        return f"^https?{_AFTER_SCHEME}$"
    if name == "binary" and max_length is not None:  # Pydantic counts bytes, not characters
        return r"^[\x00-\x7f]*$"
    return f"^({_FORMATS[name]})$" if name in _FORMATS else None
