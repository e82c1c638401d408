"""Connections to one server, with the environment's proxy and certificates."""

import os

import requests
from requests.utils import DEFAULT_CA_BUNDLE_PATH, prepend_scheme_if_needed, select_proxy
from urllib3 import PoolManager


def connections_to(url: str, count: int) -> PoolManager:
    """requests would look these up for each call, which takes as long as the call itself."""
    settings = requests.Session().merge_environment_settings(url, {}, None, True, None)
    adapter = requests.adapters.HTTPAdapter(1, count)
    pool = adapter.poolmanager
    if proxy := select_proxy(url, settings["proxies"]):
        pool = adapter.proxy_manager_for(prepend_scheme_if_needed(proxy, "http"))
    trusted = settings["verify"] if isinstance(settings["verify"], str) else DEFAULT_CA_BUNDLE_PATH
    pool.connection_pool_kw["ca_cert_dir" if os.path.isdir(trusted) else "ca_certs"] = trusted
    return pool
