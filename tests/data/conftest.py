import socket

import pytest


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A task that a test fails to find must not start its real download."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            raise RuntimeError(f"A test tried to reach {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
