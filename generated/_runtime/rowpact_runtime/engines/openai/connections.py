"""Connections to one server, with the environment's proxy and certificates, and a deadline."""

import http.client
import io
import os
import socket
import time
from typing import Any

import requests
from requests.utils import DEFAULT_CA_BUNDLE_PATH, prepend_scheme_if_needed, select_proxy
from urllib3 import PoolManager


def connections_to(url: str, count: int) -> PoolManager:
    """requests would look these up for each call, which takes as long as the call itself."""
    settings = requests.Session().merge_environment_settings(url, {}, None, True, None)
    adapter = requests.adapters.HTTPAdapter(1, count)
    manager = adapter.poolmanager
    if proxy := select_proxy(url, settings["proxies"]):
        manager = adapter.proxy_manager_for(prepend_scheme_if_needed(proxy, "http"))
    trusted = settings["verify"] if isinstance(settings["verify"], str) else DEFAULT_CA_BUNDLE_PATH
    manager.connection_pool_kw["ca_cert_dir" if os.path.isdir(trusted) else "ca_certs"] = trusted
    # Every call goes to one host, so the manager keeps this one pool.
    pool = manager.connection_from_url(url)
    usual = pool.ConnectionCls
    pool.ConnectionCls = type(usual.__name__, (usual,), {"response_class": _BoundedResponse})
    return manager


class _BoundedResponse(http.client.HTTPResponse):
    """A socket's timeout starts again with each byte. Here it bounds the whole response."""

    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_DeadlineReader(self.fp.detach(), sock))


class _DeadlineReader(io.RawIOBase):
    def __init__(self, stream: io.RawIOBase, sock: socket.socket) -> None:
        self.stream, self.sock = stream, sock
        self.deadline = time.monotonic() + (sock.gettimeout() or 0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self.sock.settimeout(left)
        return self.stream.readinto(buffer)

    def close(self) -> None:
        self.stream.close()
        super().close()
