"""The proxy and certificate rules that models, web tools and MCP servers share."""

import functools
import ipaddress
import os
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from qi_core.errors import ConfigError

if TYPE_CHECKING:
    import ssl

__all__ = ["certificates", "is_loopback", "proxy_for"]

_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def is_loopback(url: str) -> bool:
    """Return whether a URL points at this machine, without a DNS lookup."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str, proxy: str | None = None) -> str | None:
    """Return the URL of the proxy to reach `url` through, or None for a direct connection.

    The `proxy` argument wins, and an empty string means no proxy. If it is None, the proxy comes
    from `HTTPS_PROXY` or `HTTP_PROXY`, and then from `ALL_PROXY`. Those variables do not apply to
    loopback or to the hosts in `NO_PROXY`. Raises `ConfigError` if the proxy is not an HTTP proxy.
    """
    if proxy is None:
        proxy = _proxy_from_environment(url)
    proxy = (proxy or "").strip()
    if not proxy:
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    with suppress(ValueError):
        parts = urlsplit(proxy)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return proxy
    # The proxy's URL may hold a password, so the message leaves it out.
    raise ConfigError(
        f"The proxy for {urlsplit(url).hostname} is not a valid HTTP proxy, and SOCKS is not "
        "supported. Set HTTPS_PROXY to an address such as http://proxy:3128, or add the host to "
        "NO_PROXY."
    )


def _proxy_from_environment(url: str) -> str | None:
    if is_loopback(url):
        return None
    import urllib.request

    parts = urlsplit(url)
    host = parts.hostname
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or not host:
        return None
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if urllib.request.proxy_bypass(f"[{host}]:{port}" if ":" in host else f"{host}:{port}"):
        return None
    # urllib matches names and ports, but not address ranges such as 10.0.0.0/8.
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return None
    return proxy


def certificates(bundle: str | os.PathLike[str] | None = None) -> "ssl.SSLContext | None":
    """Return a TLS context that trusts the system's certificates and those in a bundle.

    The bundle is a PEM file or a folder. By default it is the one that `REQUESTS_CA_BUNDLE` or
    `CURL_CA_BUNDLE` names. With no bundle the result is None, and the system's certificates alone
    apply. Raises `ConfigError` if the bundle cannot be read.
    """
    if bundle is not None:
        return _load_bundle(os.fspath(bundle), "verify=")
    for variable in _BUNDLE_VARIABLES:
        if path := os.environ.get(variable):
            return _load_bundle(path, variable)
    return None


@functools.lru_cache(maxsize=16)
def _load_bundle(path: str, source: str) -> "ssl.SSLContext":
    """Return a TLS context with a bundle added. `source` names the setting, for the error."""
    import ssl

    context = ssl.create_default_context()
    try:
        if os.path.isdir(path):
            context.load_verify_locations(capath=path)
        else:
            context.load_verify_locations(cafile=path)
    except OSError as error:
        raise ConfigError(
            f"{source} names {path}, which cannot be read as certificates ({error.strerror}). "
            "Give the path of a PEM file."
        ) from None
    return context
