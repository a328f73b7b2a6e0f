"""Keeps an engine on loopback. Import it before the engine."""

import ipaddress
import os
import sys

import psutil

os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
)


def _is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "localhost")


def _refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not _is_loopback(host):
        print(f"{REFUSED} {host}", file=sys.stderr)  # an engine may swallow the error
        raise OSError("the tests reach no network")


def assert_no_other_host_can_connect():
    """The hook above cannot see a socket that compiled code opens."""
    for process in (me := psutil.Process(), *me.children(recursive=True)):
        for socket in process.net_connections():
            assert socket.status != psutil.CONN_LISTEN or _is_loopback(socket.laddr.ip), (process, socket)


REFUSED = "The tests refused to reach"
sys.addaudithook(_refuse_other_hosts)
