"""A server's routes for managing models, with each answer held to its OpenAPI document."""

from urllib.parse import quote

import jsonschema

from tests.support.server import wait_until


class Admin:
    def __init__(self, server):
        self.server = server
        self._document = server.ask("/openapi.json").json()

    def ask(self, method, path, body=None, id=""):
        answer = self.server.ask(path.format(id=quote(id, safe="/:")), body, method=method)
        operation = self._document["paths"][path][method.lower()]
        if answer.status == 200:
            self._check(answer.json(), operation["responses"]["200"])
            if body is not None:
                self._check(body, operation["requestBody"])
        else:
            self._check(answer.json(), operation["responses"]["default"])
            assert answer.json()["message"] == answer.error["message"]
        return answer

    def post(self, route, **body):
        """`route` is the last word of the path."""
        prefix = "/inferences/server" if "model" in route else "/v1/models"
        return self.ask("POST", f"{prefix}/{route}", body)

    def delete(self, name):
        return self.ask("DELETE", "/v1/models/{id}", id=name)

    def entry(self, name):
        answer = self.ask("GET", "/v1/models/{id}", id=name)
        return answer.json() if answer.status == 200 else None

    def names(self):
        return [model["id"] for model in self.ask("GET", "/v1/models").json()["data"]]

    def wait_for(self, name, state):
        wait_until(lambda: (self.entry(name) or {}).get("state") == state, 60)

    def pulled(self, model, **body):
        """The task, once it has ended."""
        name = self.post("pull", model=model, **body).json()["task"]["id"]
        wait_until(lambda: self.entry(name)["pull"]["status"] != "running")
        return self.entry(name)["pull"]

    def complete(self, model, **more):
        return self.server.ask("/v1/completions", {"model": model, "prompt": "a"} | more)

    def workers(self):
        return set(self.server.workers)

    def _check(self, value, described):
        schema = described["content"]["application/json"]["schema"]
        whole = schema | {"components": self._document["components"]}
        jsonschema.Draft202012Validator(whole).validate(value)
