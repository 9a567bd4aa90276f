import http.client
import json

import pytest

from tests.unit.server.client import ask, serving

PROFILE = "/export/folded"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9999", 200),
        ("127.0.0.1:9999", 200),
        ("[::1]:9999", 200),
        ("LOCALHOST", 200),
        ("rebound.test:7878", 403),
        ("localhost.rebound.test", 403),
        ("127.0.0.1.rebound.test", 403),
        ("", 403),
    ],
)
def test_host(server, host, status):
    assert ask(server, PROFILE, {"Host": host}).status == status
    assert ask(server, "/metrics", {"Host": host}).status == status


def test_a_malformed_host_is_refused(server):
    # From version 3.1 on, waitress refuses it before we see it.
    assert ask(server, PROFILE, {"Host": "["}).status in (400, 403)


def test_beyond_loopback_any_name_reaches_metrics_and_the_token_the_rest(shop):
    named = {"Host": "db7.test:7878"}
    with serving(shop, "0.0.0.0:0") as listener:
        assert ask(listener, "/metrics", named).status == 200
        assert ask(listener, PROFILE, named).status == 401
        named["Authorization"] = f"Bearer {listener.token}"
        assert ask(listener, PROFILE, named).status == 200


def test_ipv6(shop):
    with serving(shop, "[::1]:0") as listener:
        assert listener.url == f"http://[::1]:{listener.port}/"
        client = http.client.HTTPConnection("::1", listener.port)
        client.request("GET", PROFILE)
        assert b"parse_request" in client.getresponse().read()
        client.close()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_other_origins_are_refused(server, headers):
    reply = ask(server, PROFILE, headers)
    assert reply.status == 403
    assert not [name for name in reply.headers if name.lower().startswith("access-control")]


def test_a_link_from_elsewhere_opens_the_page_but_a_frame_does_not(server):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert ask(server, "/", link).status == 200
    assert ask(server, "/", link | {"Sec-Fetch-Dest": "iframe"}).status == 403


def test_only_a_same_origin_json_post_reaches_a_route(server):
    def post(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return ask(server, "/api/stacks", headers, "POST", body=json.dumps({})).status

    assert post(Content_Type="text/plain") == 415
    assert post(Content_Type="application/json", Origin="http://elsewhere.test") == 403
    assert post(Content_Type="application/json", Origin=server.url.rstrip("/")) == 405
    assert ask(server, "/api/stacks", method="OPTIONS").status == 415


@pytest.mark.parametrize("path", ["/", "/api/summary", "/export/svg", "/missing"])
def test_every_reply_is_locked_down(server, path):
    headers = ask(server, path).headers
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
