"""A team's server. It serves the scripted endpoint's model, and has keys of its own."""

from types import SimpleNamespace

import pytest

from tests.support.saved_tests import add_target
from tests.support.scripted_server import ScriptedServer, answer
from tests.support.server import Server
from tests.support.users import add_user, bearer


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    home = tmp_path_factory.mktemp("team")
    keys = {
        "TOKENRIG_ADMIN_KEY": "admin-key-of-the-server",
        "TOKENRIG_API_KEY": "inference-key-of-the-server",
        "TARGET_API_KEY": "stray-key-of-the-server",
    }
    with ScriptedServer() as endpoint:
        config = f"""
            [console]
            upload_limit = "3MiB"
            [models."org/chat"]
            engine = "openai"
            source = "m"
            base_url = "{endpoint.url}/v1"
            [models.bge-small]
            engine = "openai"
            source = "m"
            base_url = "{endpoint.url}/v1"
        """
        variables = {"TOKENRIG_HOME": str(home), "no_proxy": "127.0.0.1", **keys}
        with Server(config=config, **variables) as server:
            admin = bearer(server, keys["TOKENRIG_ADMIN_KEY"])
            yield SimpleNamespace(
                server=server,
                home=home,
                keys=keys,
                endpoint=endpoint,
                admin=admin,
                boss=add_user(admin, "boss", admin=True),
                ann=add_user(admin, "ann"),
                bob=add_user(admin, "bob"),
                target=add_target(admin, endpoint.url, "m", name="Scripted"),
            )
            assert "Traceback" not in server.log, server.log


@pytest.fixture
def endpoint(team):
    team.endpoint.script = answer
    team.endpoint.requests.clear()
    return team.endpoint
