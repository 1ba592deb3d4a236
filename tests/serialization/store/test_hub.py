"""`hf://`, against a mock of the Hub on loopback that has one private repository."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, get_session

import resilient_optim as ro
from tests.checkpoint.manager.helpers import filled, resumed
from tools.campaigns.subject import Place

TOKEN = "dummy-token"


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, known, rest = path.partition("/me/private")
        if not known or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Repository not found"}, X_Error_Code="RepoNotFound")
        action, revision, name = [*rest.split("/", 3)[1:], "", "", ""][:3]
        if revision not in ("", "main"):
            return self.reply(404, {"error": "Invalid rev"}, X_Error_Code="RevisionNotFound")
        tree = {p: {"type": "file", "size": len(data)} for p, data in files.items()}
        folders = {p.rsplit("/", up)[0] for p in files for up in range(1, p.count("/") + 1)}
        tree |= {folder: {"type": "directory"} for folder in folders}
        tree = {p: entry | {"path": p, "oid": "0"} for p, entry in tree.items()}
        if action in ("", "revision"):
            return self.reply(200, {"id": "me/private"})
        if action == "tree" and (not name or name in folders):
            return self.reply(200, [e for p, e in tree.items() if p.rpartition("/")[0] == name])
        if action == "paths-info":
            return self.reply(200, [e for p, e in tree.items() if p in unquote(body).split("=")])
        if action == "resolve" and name in files:
            first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
            return self.reply(206, files[name][int(first) : int(last) + 1 if last else None])
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [f | plain for f in json.loads(body)["files"]]})
        if action == "commit":
            for line in map(json.loads, body.splitlines()[1:]):
                files.pop(line["value"]["path"], None)
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            url = f"http://{self.headers['Host']}/me/private/commit/0"
            return self.reply(200, {"commitUrl": url, "commitOid": "0"})
        return self.reply(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")

    do_POST = do_GET


@pytest.fixture
def endpoint(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, url = {}, f"http://127.0.0.1:{server.server_port}"
        client, template = type(get_session()), "/{repo_id}/resolve/{revision}/{filename}"

        def only_to_the_mock(session, request, send=client.send, **options):
            assert str(request.url).startswith(f"{url}/")
            return send(session, request, **options)

        monkeypatch.setattr(client, "send", only_to_the_mock)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield url
        server.shutdown()


@pytest.mark.parametrize(
    ("repository", "token"),
    [("me/missing", TOKEN), ("me/private", False), ("me/private@typo", TOKEN)],
)
def test_a_repository_that_cannot_be_seen_is_no_new_run(endpoint, repository, token):
    place = Place(f"hf://{repository}/run", {"endpoint": endpoint, "token": token})
    for call in (resumed, lambda place: filled(place, 1)):
        with pytest.raises(ro.StorageError, match="does not exist, or is private"):
            call(place)


def test_a_run_in_a_repository(endpoint):
    place = Place("hf://me/private/run", {"endpoint": endpoint, "token": TOKEN})
    assert resumed(place)[0] == 0
    digests = filled(place, 2, keep_last=1)
    assert resumed(place) == (2, digests[2])
    checked = ro.verify(place.url, storage_options=place.options)
    assert [(each["step"], each["status"]) for each in checked["checkpoints"]] == [(2, "ok")]
