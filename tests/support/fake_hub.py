"""As much of Hugging Face's API as a download needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # By name: each file's bytes by its path, or None for a file that can't be had.
        self.repositories = {}
        # By commit: the files of each revision that has been asked about.
        self.revisions = {}
        self.gated = set()
        # These files stop halfway until `resume` is set.
        self.stalled = set()
        self.resume = threading.Event()
        self.lists_sizes = True
        self.requests = []
        self.downloads = []
        # The first byte of each range that was asked for.
        self.ranges = []
        self.honours_ranges = True
        # These files are sent with a byte changed, under the checksum of the right ones.
        self.garbled = set()
        # Another hub, to which requests for files are redirected as they are to the real CDN.
        self.cdn = None
        self.tokens = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def variables(self, folder):
        """They point a process at this hub, with a cache in `folder`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder),
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }

    def stop(self):
        self.resume.set()
        self.shutdown()
        self.server_close()


def _commit_of(files):
    """Any change to a repository's files is a new revision."""
    sums = sorted((name, zlib.crc32(data or b"")) for name, data in files.items())
    return hashlib.sha1(repr(sums).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        hub.tokens.add(self.headers.get("Authorization"))
        name, _, rest = path.removeprefix("/api/models")[1:].partition("/resolve/")
        name, _, revision = name.partition("/revision/")
        files, (commit, _, file) = hub.repositories.get(name), rest.partition("/")
        newest = _commit_of(files or {})
        hub.revisions[newest] = files and dict(files)
        self._commit = commit or revision or newest
        files = files and hub.revisions.get(self._commit)
        if files is None:
            self._reply(404, error="RepoNotFound")
        elif not file:
            listing = [
                {"rfilename": f, "size": len(data or b"") if hub.lists_sizes else None}
                for f, data in files.items()
            ]
            info = {"id": name, "sha": self._commit, "siblings": listing}
            self._reply(200, json.dumps(info).encode())
        elif name in hub.gated:
            self._reply(403, error="GatedRepo")
        elif files.get(file) is None:
            self._reply(404, error="EntryNotFound")
        elif hub.cdn is not None:
            etag, size = hashlib.sha256(files[file]).hexdigest(), len(files[file])
            linked = {"X-Linked-ETag": f'"{etag}"', "X-Linked-Size": size, "Content-Length": 0}
            self._send(302, linked | {"Location": hub.cdn.url + self.path}, b"", b"", False)
        else:
            if self.command == "GET":
                hub.downloads.append(file)
            self._send_file(file, files[file])

    do_HEAD = do_GET

    def _send_file(self, file, data):
        hub, status, start, end = self.server, 200, 0, len(data)
        etag = hashlib.sha256(data).hexdigest()
        if file in hub.garbled:
            data = data[:-1] + bytes([data[-1] ^ 1])
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and hub.honours_ranges:
            status, start, end = 206, int(asked[1]), int(asked[2] or end - 1) + 1
            hub.ranges.append(start)
        headers = {"ETag": f'"{etag}"', "Content-Length": end - start}
        if status == 206:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        middle = min(end, max(start, len(data) // 2))
        self._send(status, headers, data[start:middle], data[middle:end], file in hub.stalled)

    def _reply(self, status, body=b"", error=None):
        headers = {"Content-Length": len(body)} | ({"X-Error-Code": error} if error else {})
        self._send(status, headers, body, b"", False)

    def _send(self, status, headers, first, second, stalls):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": self._commit}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(first)
                if stalls:
                    self.server.resume.wait(60)
                self.wfile.write(second)

    def log_message(self, *_):
        pass
