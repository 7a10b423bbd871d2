"""The router alone, in process, with a table of three routes."""

import pytest
from starlette.requests import Request
from starlette.testclient import TestClient

from tokenrig.console.context import Principal
from tokenrig.console.route import Route
from tokenrig.console.router import Router
from tokenrig.core.errors import Unauthorized
from tokenrig.core.limits import Limits


def identify(request):
    if (name := request.headers.get("x-user")) is None:
        raise Unauthorized("Sign in first.")
    return Principal(id=name, name=name, admin=name == "root")


def nothing() -> dict:
    return {}


def echo(who: Principal, asked: Request, thing_id: str) -> list:
    return [who.name, asked.method, thing_id]


@pytest.fixture(scope="module")
def ask():
    routes = [
        Route("GET", "/api/unmarked", nothing),
        Route("GET", "/api/open", nothing, "anyone"),
        Route("GET", "/api/things/{thing_id}", echo, "user"),
    ]
    client = TestClient(Router(identify, Limits()).app(routes), follow_redirects=False)

    def ask(user, path, method="GET"):
        return client.request(method, path, headers={"x-user": user} if user else {})

    return ask


def test_a_route_is_for_admins_unless_it_is_marked(ask):
    users = (None, "ann", "root")
    assert [ask(user, "/api/unmarked").status_code for user in users] == [401, 403, 200]
    assert [ask(user, "/api/things/7").status_code for user in users] == [401, 200, 200]
    assert [ask(user, "/api/open").status_code for user in users] == [200, 200, 200]


def test_a_handler_gets_the_caller_and_the_request_under_any_name(ask):
    assert ask("ann", "/api/things/7").json() == ["ann", "GET", "7"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/api/absent", 404), ("GET", "/api/open/", 404), ("POST", "/api/open", 405)],
)
def test_only_a_user_is_told_that_a_path_or_a_method_is_wrong(ask, method, path, status):
    answer = ask("ann", path, method)
    assert answer.status_code == status
    assert answer.json()["error"]["message"] == f"There is nothing at {method} {path}."
    assert ask(None, path, method).status_code == 401


def test_a_missing_page_is_a_page_for_a_user_and_the_login_for_a_stranger(ask):
    answer = ask("ann", "/console/absent")
    assert (answer.status_code, answer.headers["content-type"]) == (404, "text/html; charset=utf-8")
    assert ask(None, "/console/absent").headers["location"].startswith("/console/login?next=")
