"""Someone who uses a server's console over HTTP."""

from tests.support.server import wait_until

# Text that must stay text wherever it is shown.
MARKUP = """<img src=x onerror="window.pwned=1"></script></textarea>'{{7*7}}"""


class Visitor:
    def __init__(self, server, headers=None):
        self.server = server
        self.headers = headers or {}

    def ask(self, method, path, body=None):
        return self.server.ask(path, body, self.headers, method)

    def api(self, method, path, body=None):
        """The JSON of a call that must succeed."""
        answer = self.ask(method, f"/api{path}", body)
        assert answer.status == 200, answer.body
        return answer.json()

    def page(self, path):
        answer = self.ask("GET", path)
        assert answer.status == 200, answer.body
        return answer.body.decode()

    def ended(self, run_id):
        """Waits for a run's end, and gives its result document."""

        def result():
            document = self.api("GET", f"/runs/{run_id}")
            return document["status"] not in ("queued", "running") and document

        return wait_until(result)
