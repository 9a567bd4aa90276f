import pytest

from ebpfprof.server.state import ServerState
from ebpfprof.server.wsgi import create_app
from tests import needs
from tests.unit.server.client import OWNER, STRANGER, ask, serving

TOKEN = "correct+horse/battery-staple"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
PROFILE = "/export/folded"


@pytest.fixture(scope="module")
def with_token(shop, tmp_path_factory):
    token_file = tmp_path_factory.mktemp("token") / "token"
    token_file.write_text(TOKEN)
    with serving(shop, token_file=token_file) as listener:
        yield listener


def test_another_user_gets_nothing_but_metrics(shop):
    needs.root()
    with serving(shop, owner=OWNER) as listener:
        for uid in (0, OWNER):
            assert "parse_request" in ask(listener, PROFILE, uid=uid).text
        rules = create_app(ServerState(listener, shop, None), OWNER).url_map.iter_rules()
        paths = {rule.rule for rule in rules if not rule.arguments}
        paths |= {PROFILE, "/api/stacks", "/web/main.js", "/debug/pprof/profile", "/missing"}
        for path in paths - {"/metrics"} | {"/metrics/../api/stacks", "//api/stacks"}:
            assert ask(listener, path, uid=STRANGER).status == 403, path
        claims = {"X-Forwarded-For": "127.0.0.1", "Authorization": "Bearer ", "Cookie": "a="}
        assert ask(listener, PROFILE, claims, uid=STRANGER).status == 403
        assert "ebpfprof_samples_total" in ask(listener, "/metrics", uid=STRANGER).text


def test_the_token_lets_another_user_in(with_token):
    needs.root()
    assert "parse_request" in ask(with_token, PROFILE, BEARER, uid=STRANGER).text
    for wrong in ("", "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer \xe9"):
        reply = ask(with_token, PROFILE, {"Authorization": wrong}, uid=STRANGER)
        assert (reply.status, reply.headers["WWW-Authenticate"][:6]) == (401, "Bearer")


def test_the_cookie_opens_the_page_and_no_data(with_token):
    needs.root()
    assert "Set-Cookie" not in ask(with_token, "/?token=wrong", uid=STRANGER).headers
    reply = ask(with_token, f"/?token={TOKEN}", uid=STRANGER)
    cookie = {"Cookie": reply.headers["Set-Cookie"].partition(";")[0]}
    assert TOKEN not in cookie["Cookie"]
    assert ask(with_token, "/web/main.js", cookie, uid=STRANGER).status == 200
    assert ask(with_token, "/api/stacks", cookie, uid=STRANGER).status == 401
