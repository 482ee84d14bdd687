"""Which addresses a fetch may connect to."""

import ipaddress
from collections.abc import Iterable

from qi_core.errors import ConfigError

_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Addresses:
    """The public ones, and those of some networks."""

    def __init__(self, networks: Iterable[str]) -> None:
        try:
            self._networks = [ipaddress.ip_network(it, strict=False) for it in networks]
        except ValueError as error:
            raise ConfigError(f"{error}. Allow a list such as ['10.0.0.0/8', '::1'].") from None

    def __contains__(self, text: str) -> bool:
        address = ipaddress.ip_address(text.partition("%")[0])
        if isinstance(address, ipaddress.IPv6Address):  # some are an IPv4 address in disguise
            translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
            address = address.ipv4_mapped or address.sixtofour or translated or address
        odd = (
            address.is_multicast or address.is_reserved or getattr(address, "is_site_local", False)
        )
        return (address.is_global and not odd) or any(address in it for it in self._networks)
