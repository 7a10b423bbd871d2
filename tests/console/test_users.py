import gzip
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.console import Visitor
from tests.support.server import Server, run_tokenrig, wait_until
from tests.support.users import PASSWORD, add_user, bearer, sign_in, signed_in
from tokenrig.console.users.sessions import Attempt, Throttle
from tokenrig.core.errors import Overloaded, Unauthorized
from tokenrig.store.database import Database
from tokenrig.store.users import UserStore


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def ada(folder):
    config = 'server.trusted_proxies = ["127.0.0.1", "10.0.0.0/8"]'
    with Server(config=config, TOKENRIG_HOME=str(folder)) as server:
        assert server.ask("/v1/models").status == 200
        first = add_user(Visitor(server), "Ada")
        assert server.ask("/v1/models").status == 401
        yield first


def login(server, name, password=PASSWORD, **headers):
    return server.ask("/api/login", {"name": name, "password": password}, headers)


def is_in(visitor):
    statuses = {visitor.ask("GET", path).status for path in ("/api/me", "/v1/models")}
    assert statuses in ({200}, {401})
    return statuses == {200}


def test_the_first_user_is_an_admin_who_cannot_be_locked_out(ada):
    path = f"/api/users/{ada.id}"
    for change in (("PUT", path, {"admin": False}), ("PUT", path, {"disabled": True})):
        assert ada.ask(*change).status == 409
    assert ada.ask("DELETE", path).status == 409
    assert ada.api("GET", "/me").items() >= {"name": "ada", "admin": True}.items()


@pytest.mark.parametrize(
    ("name", "password", "param"),
    [("ADA", PASSWORD, "name"), ("<b>", PASSWORD, "name"), ("new", "short", "password")],
)
def test_a_bad_user_is_refused_by_field(ada, name, password, param):
    answer = ada.ask("POST", "/api/users", {"name": name, "password": password})
    assert answer.error["param"] == param


def test_a_stranger_cannot_send_a_large_login(ada):
    assert login(ada.server, "ada", "x" * 2**16).status == 413


def test_the_console_reads_compressed_bodies_within_its_own_limits(ada):
    def send(path, content, headers):
        return ada.server.ask(path, gzip.compress(content), headers | {"content-encoding": "gzip"})

    assert send("/api/login", b" " * 2**20, {}).status == 413
    upload = send("/api/uploads?name=a.txt&kind=dataset", b"one\ntwo\n", ada.headers).json()
    assert ada.ask("GET", f"/api/uploads/{upload['id']}/content").body == b"one\ntwo\n"


def test_no_password_or_token_is_kept_or_logged(ada, folder):
    kept = b"".join(file.read_bytes() for file in folder.glob("tokenrig.db*"))
    assert b"$argon2id$" in kept
    for secret in (PASSWORD, ada.token):
        assert secret.encode() not in kept
        assert secret not in ada.server.log


def test_the_cookie_is_hidden_from_scripts_and_secure_behind_https(ada):
    plain = login(ada.server, "ada").headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax", "Max-Age=43200"} <= set(plain.split("; "))
    assert "Secure" not in plain
    behind = login(ada.server, "ada", host="rig.example", origin="https://rig.example")
    assert "Secure" in behind.headers["set-cookie"]
    assert login(ada.server, "ada", origin="https://other.example").status == 403


def test_a_user_is_out_at_once_when_disabled_removed_or_signed_out(ada):
    bob = add_user(ada, "bob")
    assert is_in(bearer(ada.server, bob.token))
    ada.api("PUT", f"/users/{bob.id}", {"disabled": True})
    assert not is_in(bob)
    assert login(ada.server, "bob").status == 401
    ada.api("PUT", f"/users/{bob.id}", {"disabled": False})
    assert not is_in(bob)
    first, second = sign_in(ada.server, "bob"), sign_in(ada.server, "bob")
    first.api("POST", "/logout")
    assert (is_in(first), is_in(second)) == (False, True)
    ada.api("DELETE", f"/users/{bob.id}")
    assert not is_in(second)


def test_a_new_password_ends_the_other_sessions(ada):
    here, there = add_user(ada, "cy"), sign_in(ada.server, "cy")
    change = {"current": "not this one", "password": "pässword two"}
    assert here.ask("PUT", "/api/me/password", change).error["param"] == "current"
    here.api("PUT", "/me/password", change | {"current": PASSWORD})
    assert (is_in(here), is_in(there)) == (True, False)
    assert login(ada.server, "cy", "pa\u0308ssword two").status == 200
    ada.api("PUT", f"/users/{here.id}", {"password": PASSWORD})
    assert not is_in(here)


def test_a_session_expires(ada, folder):
    dee = add_user(ada, "dee")
    with closing(sqlite3.connect(folder / "tokenrig.db")) as database, database:
        database.execute(
            "UPDATE sessions SET expires_at = expires_at - 43200 WHERE user_id = ?", [dee.id]
        )
    assert not is_in(dee)


def via_proxy(address):
    return {"x-forwarded-for": address}


def test_guesses_slow_down_the_guesser_alike_for_any_name_and_not_the_owner(ada):
    def guess(name):
        return login(ada.server, name, "a wrong guess", **via_proxy("192.0.2.1"))

    add_user(ada, "eve")
    with ThreadPoolExecutor(7) as pool:
        known, unknown = (list(pool.map(guess, [name] * 7)) for name in ("eve", "nobody"))
    assert sorted(answer.status for answer in known) == [401] * 5 + [429] * 2
    assert sorted(answer.body for answer in known) == sorted(answer.body for answer in unknown)
    # What stands before the last untrusted address is the caller's own claim.
    for chain in ("192.0.2.1", "192.0.2.2, 192.0.2.1", "192.0.2.2, 192.0.2.1:4711, 10.1.2.3"):
        refused = login(ada.server, "EVE", **via_proxy(chain))
        assert 0 < int(refused.headers["retry-after"]) <= 300
    assert login(ada.server, "eve", **via_proxy("192.0.2.2")).status == 200
    assert login(ada.server, "ada", **via_proxy("192.0.2.1")).status == 200


def test_at_a_guessers_address_a_known_browser_and_a_new_password_get_in(ada, folder):
    def known_as(name):
        cookies = login(ada.server, name).headers.get_all("set-cookie")
        return next(one for one in cookies if "_browser=" in one).partition(";")[0]

    def status(password=PASSWORD, **headers):
        return login(ada.server, "fay", password, **via_proxy("192.0.2.3"), **headers).status

    add_user(ada, "fay")
    own = known_as("fay")
    assert [status("a wrong guess") for _ in range(6)] == [401] * 5 + [429]
    assert status(cookie=own) == 200
    assert ada.server.ask("/api/me", headers={"cookie": own}).status == 401
    for other in (known_as("ada"), own.replace("=", "=0"), "tokenrig_browser=é."):
        assert status(cookie=other) == 429
    run_tokenrig("users", "passwd", "fay", stdin="another one", TOKENRIG_HOME=str(folder))
    assert status("another one") == 200


def test_a_new_password_lifts_the_lock_on_an_address_too(ada, folder):
    def digest():
        with closing(Database(folder)) as database:
            return UserStore(database, folder).passwords_digest()

    gus, before = add_user(ada, "gus"), digest()
    assert digest() == before
    ada.api("PUT", f"/users/{gus.id}", {"password": PASSWORD})
    throttle = Throttle()
    for n in range(30):
        guess(throttle, Attempt(f"u{n}", "192.0.2.4", before))
    assert guess(throttle, Attempt("gus", "192.0.2.4", before)) == 429
    assert guess(throttle, Attempt("gus", "192.0.2.4", digest())) == 401


def guess(throttle, attempt):
    with pytest.raises((Unauthorized, Overloaded)) as caught, throttle.counting(attempt):
        raise Unauthorized("wrong")
    return caught.value.status


def test_one_network_is_throttled_across_names_until_time_has_passed():
    now = [0.0]
    throttle = Throttle(lambda: now[0])
    statuses = [guess(throttle, Attempt(f"u{n}", f"2001:db8::{n}")) for n in range(31)]
    assert statuses == [401] * 30 + [429]
    assert guess(throttle, Attempt("u0", "2001:db8:1::1")) == 401
    now[0] = 301
    assert guess(throttle, Attempt("u0", "2001:db8::1")) == 401


def test_a_guesser_with_many_addresses_gets_one_try_from_each_and_the_owner_still_gets_in():
    throttle = Throttle()
    tries = [
        [guess(throttle, Attempt("ada", f"192.0.2.{n}")) for _ in range(6)].count(401)
        for n in range(50)
    ]
    assert tries == [5] * 4 + [1] * 46
    for _ in range(10):
        with throttle.counting(Attempt("ada", "198.51.100.1")):
            pass
    browser = Attempt("ada", "192.0.2.1", browser="known")
    assert [guess(throttle, browser) for _ in range(6)] == [401] * 5 + [429]


@pytest.mark.parametrize(
    "wanted", ["//other.example", "/%5Cother.example", "https://other.example", "/%09/a", "/api/me"]
)
def test_the_login_leads_only_to_pages_of_the_console(ada, wanted):
    assert ada.ask("GET", f"/console/login?next={wanted}").headers["location"] == "/"
    assert 'data-then="/"' in Visitor(ada.server).page(f"/console/login?next={wanted}")


def test_the_admin_key_signs_in_until_it_is_changed():
    keys = {"TOKENRIG_API_KEY": "user-secret", "TOKENRIG_ADMIN_KEY": "admin-secret"}
    with Server(**keys) as server:
        assert 'name="key"' in Visitor(server).page("/console/login")
        assert server.ask("/api/login", {"key": "user-secret"}).status == 401
        holder = signed_in(server, {"key": "admin-secret"})
        assert holder.api("GET", "/users") == {"users": []}
    with Server(**keys | {"TOKENRIG_ADMIN_KEY": "another"}) as holder.server:
        assert not is_in(holder)


def test_a_running_server_follows_the_command_line_without_its_console():
    with Server() as server:
        assert server.ask("/metrics").status == 200
        assert "as an admin" in run_tokenrig("users", "add", "ada", stdin=f"{PASSWORD}\n").stdout
        assert server.ask("/metrics").status == 401
        assert server.consoles == []
        ada = sign_in(server, "ada")
        run_tokenrig("users", "passwd", "ada", stdin="another one\r\n")
        assert not is_in(ada)
        ada = sign_in(server, "ada", "another one")
        assert "No active admin" in run_tokenrig("users", "disable", "ada").stdout
        assert not is_in(ada)
        (listed,) = json.loads(run_tokenrig("users", "list", "--json", "-").stdout)
        assert (listed["name"], listed["disabled"]) == ("ada", True)
        assert "users rm" in run_tokenrig("users", "open").stderr
        assert "stays closed" in run_tokenrig("users", "rm", "ada").stdout
        assert not is_in(Visitor(server))
    with Server() as restarted:
        assert "tokenrig users open" in restarted.ask("/metrics").error["message"]
        assert run_tokenrig("users", "open").returncode == 0
        assert is_in(Visitor(restarted))


def test_beyond_loopback_a_user_is_enough_and_the_last_one_leaves_it_closed():
    run_tokenrig("users", "add", "ada", stdin=PASSWORD)
    with Server("--host", "0.0.0.0") as server:
        server.url = server.url.replace("0.0.0.0", "127.0.0.1")
        assert run_tokenrig("users", "rm", "ada").returncode == 0
        assert run_tokenrig("users", "open").returncode == 0
        assert server.ask("/v1/models").status == 401


def test_a_user_added_with_no_signal_closes_the_server_too(home):
    run_tokenrig("users", "list")
    with Server() as server:
        assert server.ask("/v1/models").status == 200
        with closing(sqlite3.connect(home / "tokenrig.db")) as database, database:
            database.execute("INSERT INTO users VALUES ('1', 'ada', '', 1, 0, 0)")
        wait_until(lambda: server.ask("/v1/models").status == 401)
