import socket

from bellpull.gateway.http.server import UNSENT_BYTES, listen


def test_unsent_data_is_limited_where_python_has_no_name_for_the_option(monkeypatch):
    monkeypatch.delattr(socket, "TCP_NOTSENT_LOWAT", raising=False)
    with listen("127.0.0.1", 0) as listener:
        assert listener.getsockopt(socket.IPPROTO_TCP, 25) == UNSENT_BYTES  # from linux/tcp.h
