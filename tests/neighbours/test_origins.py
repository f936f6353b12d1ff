"""Web pages of other sites cannot use a server, unless it is told to let them."""

import pytest

from bellpull.cli.gateway_settings import settings_from
from bellpull.cli.options import GatewayFlags
from testing.api import Api
from tests.support.stack import stack

OTHER = "https://other.example"


@pytest.mark.parametrize(
    ("flags", "is_loopback", "served", "refused"),
    [
        (
            {},
            True,
            [
                *({"host": h} for h in ("localhost:80", "LOCALHOST.", "[::1]:8", "10.0.0.1")),
                {"host": "localhost:8080", "origin": "http://localhost:8080"},
                {"origin": OTHER, "sec-fetch-site": "same-origin"},  # a proxy changed the Host
            ],
            [
                *({"host": h} for h in ("other.example", "localhost.example", "[", "127.0.0.1.x")),
                *({"origin": o} for o in (OTHER, "null", "", "http://localhost:3000")),
                {"host": "other.example", "origin": OTHER, "sec-fetch-site": "same-origin"},
            ],
        ),
        (
            {"allow_host": ["https://Chat.example:8443/"], "allow_origin": [f"{OTHER}/"]},
            True,
            [{"host": "chat.example"}, {"origin": OTHER}],
            [{"host": "other.example"}, {"origin": "http://other.example"}],
        ),
        (
            {"allow_origin": ["localhost"]},
            True,
            [{"origin": f"http://{host}"} for host in ("localhost:3000", "127.0.0.1", "[::1]:81")],
            [{"origin": f"http://{host}"} for host in ("localhost.example", "127.0.0.1.example")],
        ),
        ({}, False, [{"host": "any.example"}], [{"origin": OTHER}]),
        ({"allow_host": ["a.example"]}, False, [{"host": "a.example"}], [{"host": "b.example"}]),
        ({"allow_host": ["*"], "allow_origin": ["*"]}, True, [{"host": "a", "origin": OTHER}], []),
    ],
)
async def test_foreign_origins_and_names_are_refused(tiny, flags, is_loopback, served, refused):
    given = settings_from(GatewayFlags(**flags), True, is_loopback)
    allowed = {"allowed_hosts": given.allowed_hosts, "allowed_origins": given.allowed_origins}
    async with stack(tiny, **allowed) as client:
        for headers in served + refused:
            sent = {"host": "localhost", "content-type": "text/plain", **headers}
            response = await client.post("/tokenize", content="{}", headers=sent)
            assert response.status_code == (200 if headers in served else 403), headers
            assert (headers in served) != ("--allow-" in response.text)


def test_a_loopback_server_checks_the_name_by_default(processes, tiny):
    http = Api(processes.bellpull("serve", "-m", tiny).ready()).http
    for path in ("/", "/health", "/slots"):
        assert http.get(path).status_code == 200
        assert http.get(path, headers={"host": "other.example"}).status_code == 403


async def test_localhost_as_an_origin_passes_a_browsers_preflight(tiny):
    asked = {"origin": "http://localhost:5173", "access-control-request-method": "POST"}
    async with stack(tiny, allowed_origins=("localhost",), api_keys=("a",)) as client:
        response = await client.options("/completion", headers=asked)
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == asked["origin"]
