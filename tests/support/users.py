"""Users of a server's console. Give such a server a TOKENRIG_HOME of its own."""

from tests.support.console import Visitor

PASSWORD = "correct horse"


def sign_in(server, name, password=PASSWORD):
    return signed_in(server, {"name": name, "password": password})


def signed_in(server, credentials):
    """A Visitor with a cookie and a CSRF token, as in a browser. It has `id` and `token` too."""
    answer = server.ask("/api/login", credentials)
    assert answer.status == 200, answer.body
    person, cookie = answer.json()["person"], answer.headers["set-cookie"].partition(";")[0]
    visitor = Visitor(server, {"cookie": cookie, "x-csrf-token": person["csrf_token"]})
    visitor.id, visitor.token = person["id"], answer.json()["token"]
    return visitor


def add_user(by, name, *, admin=False):
    """`by` is an admin, or any Visitor of an open server, which its first user closes."""
    by.api("POST", "/users", {"name": name, "password": PASSWORD, "admin": admin})
    return sign_in(by.server, name)


def sign_tab_in(tab, visitor):
    name, _, value = visitor.headers["cookie"].partition("=")
    tab.page.context.add_cookies([{"name": name, "value": value, "url": visitor.server.url}])


def bearer(server, token):
    return Visitor(server, {"authorization": f"Bearer {token}"})
