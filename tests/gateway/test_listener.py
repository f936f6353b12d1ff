import socket

import pytest

from bellpull.gateway.http.server import UNSENT_BYTES, listen, listen_on_all


def test_unsent_data_is_limited_where_python_has_no_name_for_the_option(monkeypatch):
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)
    with listen("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, 25) == UNSENT_BYTES  # from linux/tcp.h


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
@pytest.mark.parametrize("hosts", [["::"], ["[::]"], ["0.0.0.0", "::"]])
def test_all_addresses_are_those_of_ipv4_too(hosts):
    listeners = listen_on_all(hosts, 0)
    (port,) = {listener.getsockname()[1] for listener in listeners}
    with socket.create_connection(("127.0.0.1", port)) as client, listeners[0].accept()[0] as peer:
        assert peer.getpeername()[1] == client.getsockname()[1]
    assert listeners[-1].family == socket.AF_INET6
    for listener in listeners:
        listener.close()
