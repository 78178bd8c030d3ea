"""From a web server, an error is never taken for a missing file or for an empty folder."""

import html
import os
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stoker import UserError
from stoker.readers import bucket

from image_fixtures import assert_loads_like, write_tree

pytestmark = pytest.mark.slow
CLASSES = ["a&b", "http errors", "猫"]


class Handler(SimpleHTTPRequestHandler):
    """Its links are escaped for HTML and no further, as some servers write them."""

    def log_message(self, *given):
        pass

    def send_head(self):
        if status := self.server.before(self):
            return self.send_error(status)
        folder = self.translate_path(self.path)
        if not os.path.isdir(folder) or not self.path.endswith("/"):
            return super().send_head()
        names = [n + "/" * os.path.isdir(os.path.join(folder, n)) for n in os.listdir(folder)]
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        if self.command == "GET":
            links = (f'<a href="{html.escape(name)}">' for name in ["../", "?C=N", *names])
            self.wfile.write("".join(links).encode())

    def copyfile(self, source, target):
        while piece := source.read(100):
            target.write(piece)
            time.sleep(self.server.pause)


@pytest.fixture
def web(tmp_path, monkeypatch):
    """`before` is called for each request, and may give the status of an error."""
    monkeypatch.setattr(bucket, "WAITS_S", (0, 0))
    root = write_tree(tmp_path / "site/d", *(f"{c}/{n}.png" for c in CLASSES for n in range(2)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root.parent)) as server:
        server.root, server.url = root, f"http://127.0.0.1:{server.server_port}/d/"
        server.before, server.pause = lambda request: None, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_folders_of_any_name_are_listed_and_their_files_asked_for_side_by_side(web, load):
    together = threading.Barrier(2, timeout=30)

    def wait_for_another(request):
        if request.command == "HEAD" and request.path.endswith(".png"):
            together.wait()

    web.before = wait_for_another
    data = load(web.url)
    assert data.classes == CLASSES and not together.broken
    assert_loads_like(data, load(web.root))


@pytest.mark.parametrize("end", ["errors/", "errors/1.png"])
def test_a_busy_server_is_asked_again_and_a_failing_one_stops_the_run(web, load, end):
    web.before = lambda request: request.path.endswith(end) and 503
    with pytest.raises(UserError, match="503"):
        load(web.url)
    statuses = [503, 503]
    web.before = lambda request: request.path.endswith(end) and statuses and statuses.pop()
    assert_loads_like(load(web.url), load(web.root))
    assert not statuses


def test_a_download_that_keeps_moving_has_no_limit(web, load, monkeypatch):
    import aiohttp

    monkeypatch.setattr("aiohttp.client.DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.5))
    web.pause = 0.1
    assert_loads_like(load(web.url), load(web.root))
