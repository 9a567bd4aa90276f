"""What a real browser lets other pages do. It runs as the owner, so the uid check lets it in."""

import http.server
import threading

import pytest
from playwright.sync_api import expect

from ebpfprof.server import access
from tests import synthetic
from tests.integration.web.browser import leave, settle, visit
from tests.unit.server.client import serving

ATTEMPTS = """async (target) => {
  const read = (promise) => promise.then((reply) => reply.text(), () => "refused");
  const embed = (tag) => new Promise((done) => {
    const element = Object.assign(document.createElement(tag), { src: target + "web/dom.js" });
    Object.assign(element, { onload: () => done("loaded"), onerror: () => done("refused") });
    document.body.append(element);
  });
  return [
    await read(fetch(target + "export/folded")),
    await read(fetch(target + "api/stacks", { credentials: "include" })),
    await read(fetch(target + "api/stacks", { mode: "no-cors" })),
    await read(fetch(target + "api/stacks", { method: "POST", body: "{}" })),
    await embed("script"),
  ];
}"""


@pytest.fixture
def other_port():
    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<p>Another site</p>")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever, args=(0.05,)).start()
        yield site.server_port
        site.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "elsewhere.test"])
def test_another_origin_cannot_read_or_frame(page, console, server, other_port, host):
    page.goto(f"http://{host}:{other_port}/")
    assert page.evaluate(ATTEMPTS, server.url) == ["refused"] * 5
    page.evaluate(
        """(src) => new Promise((onload) =>
          document.body.append(Object.assign(document.createElement("iframe"), { src, onload }))
        )""",
        server.url,
    )
    assert page.frames[1].url != server.url
    leave(page, console)


def test_a_rebound_name_is_refused(page, console, server):
    reply = page.goto(f"http://rebound.test:{server.port}/api/stacks")
    assert reply.status == 403
    assert "parse_request" not in page.content()
    leave(page, console)


def test_a_remote_browser_signs_in_with_the_printed_address(page, shop, monkeypatch):
    monkeypatch.setattr(access, "peer_uid", lambda connection: None)
    with serving(shop, "0.0.0.0:0") as listener:
        origin = f"http://db7.test:{listener.port}/"
        visit(page, f"{origin}?token={listener.token}#view=functions")
        assert page.url == f"{origin}#view=functions"
        page.reload()
        settle(page)
        expect(page.locator("main")).to_contain_text("parse_request")
        page.goto("about:blank")


def test_the_policy_runs_only_the_pages_own_modules(page, console, server, shop, tmp_path):
    (tmp_path / "shop.html").write_bytes(synthetic.export(shop, "html"))
    for url in (server.url, (tmp_path / "shop.html").as_uri()):
        visit(page, url)
        attempt = """import("data:text/javascript,").then(() => "ran", () => "refused")"""
        assert page.evaluate(attempt) == "refused"
    leave(page, console)
