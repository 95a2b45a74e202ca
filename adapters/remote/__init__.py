"""Proxies: other servers as backends, over HTTP and without torch."""
