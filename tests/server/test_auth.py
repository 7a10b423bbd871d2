import pytest

from tests.support.server import Server, run_tokenrig, wait_until

# Never loaded: these tests stop at the door.
MODEL = '[models.m]\nsource = "absent.gguf"\n'
NAMES = '[server]\nallowed_hosts = ["Box.example"]\ncors_origins = ["https://app.example/"]\n'


@pytest.fixture(scope="module")
def keyless():
    with Server(config=NAMES + MODEL) as server:
        yield server


@pytest.fixture(scope="module")
def keyed():
    keys = {"TOKENRIG_API_KEY": "user-secret", "TOKENRIG_ADMIN_KEY": "admin-secret"}
    with Server(config=NAMES + MODEL, FORWARDED_ALLOW_IPS="*", **keys) as server:
        yield server


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "localhost:1"},
        {"host": "[::1]:8100"},
        {"host": "box.example:443"},
        {"host": "localhost:8100", "origin": "http://localhost:8100"},
        {"authorization": "Bearer anything"},
    ],
)
def test_without_a_key_local_callers_are_let_in(keyless, headers):
    assert keyless.ask("/v1/models", headers=headers).status == 200


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"host": "other.example"}, "allowed_hosts"),
        ({"host": "127.0.0.1.other.example"}, "allowed_hosts"),
        ({"host": "other.example@localhost"}, "allowed_hosts"),
        ({"host": "[broken"}, "allowed_hosts"),
        ({"origin": "https://other.example"}, "cors_origins"),
        ({"origin": "null"}, "cors_origins"),
        ({"host": "localhost:8100", "origin": "http://localhost:3000"}, "cors_origins"),
    ],
)
def test_without_a_key_a_foreign_page_is_refused(keyless, headers, setting):
    assert keyless.ask("/v1/models/stop", {"model": "m"}, headers).status == 403
    answer = keyless.ask("/v1/completions", {"prompt": "a"}, headers)
    assert answer.status == 403
    assert setting in answer.error["message"]
    assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize(
    "header",
    [
        {"Forwarded": "for=192.0.2.1"},
        {"X-Forwarded-For": "127.0.0.1"},
        {"X-Forwarded-Proto": "https"},
        {"X-Forwarded-Host": ""},
        {"X-Real-IP": "192.0.2.1"},
        {"Via": "1.1 proxy"},
        {"CF-Connecting-IP": "192.0.2.1"},
        {"Via": "1.1 proxy", "Host": "box.example", "Authorization": "Bearer anything"},
    ],
)
def test_a_request_through_a_proxy_needs_the_server_to_have_a_key(keyless, keyed, header):
    user = {"name": "ada", "password": "correct horse"}
    for call in (("/v1/models", None), ("/v1/messages", {}), ("/api/users", user), ("/", None)):
        answer = keyless.ask(*call, header)
        assert answer.status == 403
        assert b"TOKENRIG_API_KEY" in answer.body
    assert keyless.ask("/health", headers=header).status == 200
    assert keyed.ask("/v1/models", headers=header | {"api-key": "user-secret"}).status == 200


def test_no_proxy_is_believed_unless_it_is_listed(keyed):
    keyed.ask("/v1/models", headers={"x-forwarded-for": "192.0.2.1", "x-request-id": "claims"})
    wait_until(lambda: "request_id=claims " in keyed.log)
    keyed.wait_for_log("request_id=claims client=127.0.0.1 ")


def test_a_listed_origin_may_call_from_a_browser(keyless, keyed):
    origin = {"origin": "https://app.example"}
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,content-type",
    }
    preflight = keyed.ask("/v1/completions", headers=origin | asking, method="OPTIONS")
    for answer in (preflight, keyless.ask("/v1/models", headers=origin)):
        assert answer.status == 200
        assert answer.headers["access-control-allow-origin"] == "https://app.example"


@pytest.mark.parametrize("key", ["user-secret", "admin-secret"])
def test_a_key_is_taken_from_any_of_three_headers(keyed, key):
    for headers in ({"authorization": f"Bearer {key}"}, {"api-key": key}, {"x-api-key": key}):
        assert keyed.ask("/v1/models", headers=headers | {"host": "any.example"}).status == 200
    assert key not in keyed.log


@pytest.mark.parametrize("value", ["Bearer user-secre", "Bearer ", "Basic user-secret", "Bearer é"])
def test_a_wrong_key_is_refused(keyed, value):
    answer = keyed.ask("/v1/models", headers={"authorization": value})
    assert (answer.status, answer.error["code"]) == (401, "invalid_api_key")


def test_with_a_key_only_health_is_open(keyed):
    document = keyed.ask("/openapi.json", headers={"api-key": "user-secret"}).json()
    own = [path for path in document["paths"] if not path.startswith("/api/")]
    paths = [*own, "/openapi.json", "/no/such/route", "/health/../v1/models"]
    assert {path for path in paths if keyed.ask(path).status != 401} == {"/health", "/healthz"}


def test_the_inference_key_opens_only_inference(keyed):
    user, admin = {"api-key": "user-secret"}, {"api-key": "admin-secret"}
    opened = set()
    for path, operations in keyed.ask("/openapi.json", headers=user).json()["paths"].items():
        # tests/console/test_access.py walks the console's.
        for method, operation in () if path.startswith("/api/") else operations.items():
            request = path.format(id="absent"), None
            answer = keyed.ask(*request, user, method.upper())
            assert (answer.status == 403) == ("ADMIN_KEY" in operation.get("description", ""))
            if answer.status == 403:
                assert "Send its TOKENRIG_ADMIN_KEY" in answer.error["message"]
            else:
                opened.add(f"{method} {path}")
            assert keyed.ask(*request, admin, method.upper()).status not in (401, 403)
    posts = "v1/chat/completions v1/completions v1/embeddings tokenize detokenize"
    posts += " inferences/server/chat_completion inferences/server/embedding"
    posts += " v1/responses v1/messages v1/messages/count_tokens"
    gets = "v1/models v1/models/{id} health healthz metrics"
    assert opened == {
        *(f"post /{path}" for path in posts.split()),
        *(f"get /{path}" for path in gets.split()),
    }


def test_with_only_an_inference_key_nobody_manages_models():
    with Server(config=MODEL, TOKENRIG_API_KEY="user-secret") as server:
        answer = server.ask("/v1/models/stop", {"model": "m"}, {"api-key": "user-secret"})
    assert answer.status == 403
    assert "Restart it with a TOKENRIG_ADMIN_KEY" in answer.error["message"]


def test_listening_beyond_loopback_needs_a_key():
    result = run_tokenrig("serve", "absent.gguf", "--host", "0.0.0.0", "--port", 0)
    assert result.returncode == 2
    assert "TOKENRIG_API_KEY" in result.stderr
