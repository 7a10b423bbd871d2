"""Walks every route. A new one fails here until these tables say how to call it."""

import re
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlencode

import jsonschema
import pytest
from openapi_spec_validator import validate

from tests.support.console import Visitor
from tests.support.saved_tests import add_target, add_test, add_upload
from tests.support.server import Server
from tests.support.simulator import Simulator
from tests.support.users import PASSWORD, add_user, bearer, sign_in
from tokenrig.config.settings import ConsoleSettings
from tokenrig.console.app import route_table
from tokenrig.console.context import ConsoleContext
from tokenrig.core.limits import Limits
from tokenrig.server.console_messages import Setup
from tokenrig.store.database import Database

MARK = "private-to-ann"
SERVED = '[models.m]\nengine = "openai"\nsource = "simulated"\nbase_url = "{}/v1"\n'
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010806000000"
    "1f15c4890000000d4944415478da63f8cfc0f01f00050001ff56c72f0d0000000049454e44ae426082"
)
OPEN = {"GET /console/login", "POST /api/login", "GET /console/static/{name}"}
FOR_ADMINS = re.compile(
    r"\w+ /\w+/users.*|GET /console/(webhooks|targets/).*"
    r"|(?!POST /api/targets/{target_id}/try)(POST|PUT|DELETE) /api/(targets|webhooks|models).*"
)
# Parameters that name something with an owner, and the kind of each.
OWNED = {"run_id": "run_id", "test_id": "test_id", "upload_id": "upload_id"}
OWNED_IN_QUERY = OWNED | {"run": "run_id", "test": "test_id", "search": "model"}
HARMLESS_IN_QUERY = {"dropped", "level", "model", "number", "what", "format", "target"}
HARMLESS_IN_QUERY |= {"page", "size", "status", "sort", "outcome", "warmup", "order"}
# They are let through to the server, which has no such model to pull.
PULLS = ("POST /api/models/pull", "POST /api/models/cancel-pull")
WITHOUT_A_BODY = re.compile(r"DELETE .*|POST .*/(logout|copies|runs|again|stop|try)")


def bodies(world, ids):
    test = {"name": MARK, "target": ids["target_id"], "options": {"requests": 2, "max_tokens": 3}}
    test["messages"] = [{"role": "user", "text": MARK, "images": [{"upload": ids["upload_id"]}]}]
    target = {"url": world.simulator.url, "model": "simulated"}
    webhook = {"name": "hook", "kind": "json", "url": f"{world.simulator.url}/hook"}
    return {
        "POST /api/login": {"name": "ann", "password": PASSWORD},
        "PUT /api/me/password": {"current": PASSWORD, "password": PASSWORD},
        "POST /api/users": {"name": "new", "password": PASSWORD},
        "PUT /api/users/{user_id}": {"admin": False},
        "POST /api/targets": target,
        "POST /api/targets/try": target,
        "PUT /api/targets/{target_id}": target,
        "POST /api/tests": test,
        "POST /api/tests/command": test,
        "PUT /api/tests/{test_id}": test,
        "POST /api/tests/{test_id}/command": test,
        "POST /api/uploads": PNG,
        "POST /api/webhooks": webhook,
        "PUT /api/webhooks/{webhook_id}": webhook,
        "POST /api/models/load": {"model": "m"},
        "POST /api/models/unload": {"model": "m"},
        **{name: {"model": "./absent.gguf"} for name in PULLS},
    }


def queries(ids):
    compared = {"run": [ids["run_id"], ids["other_run"]]}
    exports = ("result", "report", "requests", "chunks")
    return {
        "POST /api/uploads": [{"name": "dot.png", "kind": "image"}],
        "GET /api/compare": [compared],
        "GET /console/compare": [compared, {"run": ids["run_id"]}, {}],
        "GET /api/runs/{run_id}/export": [{"what": what} for what in exports],
        "GET /api/runs/{run_id}/request": [{"level": 0, "number": 0}],
        "GET /console/runs/{run_id}/request": [{"level": 0, "number": 0}],
    }


def calls(world, route, ids=None, **more):
    """The method, path and body of each way to call it."""
    ids, name = ids or world.ids, label(route)
    body = bodies(world, ids).get(name)
    assert body or route.method == "GET" or WITHOUT_A_BODY.fullmatch(name), f"No body for {name}"
    path = re.sub(r":\w+}", "}", route.path).format(**ids)
    for query in queries(ids).get(name, [{}]):
        yield route.method, f"{path}?{urlencode(query | more, doseq=True)}", body


def label(route):
    return f"{route.method} {route.path}"


def query_fields(route):
    return getattr(route.annotations.get("query"), "__struct_encode_fields__", ())


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with (
        Simulator("--ttft", "1ms", "--gap", "1ms") as simulator,
        Server(config=SERVED.format(simulator.url), TOKENRIG_HOME=str(home)) as server,
    ):
        keys = {"admin_key": "unused", "inference_key": "unused"}
        setup = Setup(url=server.url, **keys, settings=ConsoleSettings(), limits=Limits())
        with closing(Database(home)) as database:
            routes = route_table(ConsoleContext(setup, home, database))
        admin = add_user(Visitor(server), "root")
        ann, bob, spare = (add_user(admin, name) for name in ("ann", "bob", "spare"))
        world = SimpleNamespace(
            routes=routes, server=server, simulator=simulator, admin=admin, ann=ann, bob=bob
        )
        ids = world.ids = {"name": "console.css", "model": "simulated"}
        ids |= {"user_id": spare.id, "target_id": add_target(admin, simulator.url)}
        ids["upload_id"] = add_upload(ann, f"{MARK}.png", PNG, "image")
        made = bodies(world, ids)
        ids["webhook_id"] = admin.api("POST", "/webhooks", made["POST /api/webhooks"])["id"]
        ids["test_id"] = ann.api("POST", "/tests", made["POST /api/tests"])["id"]
        for kind in ("run_id", "other_run"):
            ids[kind] = ann.api("POST", f"/tests/{ids['test_id']}/runs")["id"]
        assert ann.ended(ids["other_run"])["status"] == "completed"
        world.document = admin.ask("GET", "/openapi.json").json()
        yield world


def server_routes(world):
    """The method, the path and whether it is for admins."""
    yield "GET", "/openapi.json", False
    for path, operations in world.document["paths"].items():
        if not path.startswith(("/api/", "/health")):
            for method, operation in operations.items():
                yield method.upper(), path.format(id="absent"), "description" in operation


def test_the_openapi_document_is_valid_and_has_every_call(world):
    validate(world.document)
    for route in world.routes:
        if route.path.startswith("/api/"):
            path = re.sub(r":\w+}", "}", route.path)
            operation = world.document["paths"][path][route.method.lower()]
            assert operation["summary"], label(route)
            asked = {p["name"] for p in operation.get("parameters", ()) if p["in"] == "query"}
            assert asked == set(query_fields(route))
        else:
            assert route.method == "GET"


def test_a_stranger_gets_only_the_login(world):
    assert {label(route) for route in world.routes if route.access == "anyone"} == OPEN
    forged = Visitor(world.server, {"cookie": "tokenrig_session=trs_made-up"})
    for stranger in (Visitor(world.server), forged, bearer(world.server, "trs_made-up")):
        for route in (route for route in world.routes if label(route) not in OPEN):
            for call in calls(world, route):
                answer = stranger.ask(*call)
                if route.path.startswith("/api/"):
                    assert answer.status == 401, call
                else:
                    assert answer.headers["location"].startswith("/console/login?next="), call
        for method, path, _ in server_routes(world):
            assert stranger.ask(method, path).status == 401, path


def test_a_user_is_refused_what_is_for_admins(world):
    for route in world.routes:
        assert (route.access == "admin") == bool(FOR_ADMINS.fullmatch(label(route))), label(route)
        if route.access == "admin":
            assert {world.bob.ask(*call).status for call in calls(world, route)} == {403}
    for method, path, for_admins in server_routes(world):
        for user in (world.bob, bearer(world.server, world.bob.token)):
            status = user.ask(method, path).status
            assert (status == 401, status == 403) == (False, for_admins), path
        assert world.admin.ask(method, path).status not in (401, 403), path


def test_a_user_may_chat_by_cookie_or_by_token(world):
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    for user in (world.bob, bearer(world.server, world.bob.token)):
        assert user.ask("POST", "/v1/chat/completions", chat).json()["choices"]


def test_every_change_with_a_cookie_needs_its_csrf_token_and_origin(world):
    own = world.admin.headers
    changes = [(method, path, None) for method, path, _ in server_routes(world)]
    changes += [call for r in world.routes if label(r) not in OPEN for call in calls(world, r)]
    for headers in (
        {"cookie": own["cookie"]},
        own | {"x-csrf-token": world.bob.headers["x-csrf-token"]},
        own | {"origin": "http://127.0.0.1:1"},
    ):
        for call in (call for call in changes if call[0] != "GET"):
            assert Visitor(world.server, headers).ask(*call).status == 403, call


def test_what_is_anothers_answers_as_if_it_did_not_exist(world):
    ids = world.ids
    private = [*OWNED, "other_run"]
    absent = ids | {kind: ids[kind][:-4] + "ffff" for kind in private}

    def seen(call, ids):
        answer = world.bob.ask(*call)
        text = answer.body.decode()
        for kind in private:
            text = text.replace(ids[kind], "ID")
        return answer.status, text

    checked = 0
    for route in (route for route in world.routes if route.access == "user"):
        for call, twin in zip(calls(world, route), calls(world, route, absent), strict=True):
            if any(ids[kind] in str(call) for kind in private):
                status, text = seen(call, ids)
                assert status in ((404,) if call[1] != twin[1] else (400, 404)), call
                assert (status, text) == seen(twin, absent), call
                checked += 1
    assert checked > 20


def test_anothers_upload_cannot_be_put_into_ones_own_test(world):
    target = world.ids["target_id"]
    own = add_test(world.bob, target, requests=1, prompt="Hello")
    rows = add_upload(world.ann, "rows.jsonl", b'{"prompt": "%b"}\n' % MARK.encode())
    body = {"name": "Borrowed", "target": target, "dataset": rows}
    assert world.ann.ask("POST", "/api/tests", body).status == 200
    for method, path in (("POST", ""), ("PUT", f"/{own}"), ("POST", f"/{own}/command")):
        assert world.bob.ask(method, f"/api/tests{path}", body).status in (400, 404)


def test_nothing_that_a_user_can_get_tells_of_anothers_things(world):
    telling = set()
    for route in (route for route in world.routes if route.method == "GET"):
        fields = set(query_fields(route)) - HARMLESS_IN_QUERY
        assert fields <= set(OWNED_IN_QUERY), f"Do these of {label(route)} name a thing?"
        for query in ({}, *({field: world.ids[OWNED_IN_QUERY[field]]} for field in fields)):
            for call in calls(world, route, **query):
                text = world.bob.ask(*call).body.decode(errors="replace")
                unasked = [world.ids[kind] for kind in OWNED if world.ids[kind] not in call[1]]
                assert not [secret for secret in (MARK, *unasked) if secret in text], call
                if MARK.encode() in world.ann.ask(*call).body:
                    telling.add(route.path)
    assert telling >= {"/", "/console/runs", "/api/runs", "/api/tests", "/console/compare"}


def test_the_owner_or_an_admin_succeeds_with_the_same_calls(world):
    """It comes last, since it deletes the things."""
    for route in sorted(world.routes, key=lambda r: (r.method == "DELETE", r.access == "admin")):
        visitor = world.admin if route.access == "admin" else world.ann
        if route.path == "/api/logout":
            visitor = sign_in(world.server, "ann")
        elif route.access == "anyone":
            visitor = Visitor(world.server)
        elif label(route) == "DELETE /api/targets/{target_id}":
            world.ids["target_id"] = add_target(world.admin, world.simulator.url, "unused")
        for call in calls(world, route):
            answer = visitor.ask(*call)
            allowed = (200, 400, 404) if label(route) in PULLS else (200,)
            assert answer.status in allowed, f"{call} {answer.body[-900:]}"
            if answer.status == 200 and answer.headers.get_content_type() == "application/json":
                described = world.document["paths"][route.path][route.method.lower()]
                content = described["responses"]["200"]["content"]["application/json"]
                schema = content.get("schema", {}) | {"components": world.document["components"]}
                jsonschema.Draft202012Validator(schema).validate(answer.json())
