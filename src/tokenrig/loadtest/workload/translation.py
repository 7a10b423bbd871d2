"""The endpoints that hold a conversation in other words than chat's."""

from collections.abc import Callable

from tokenrig.loadtest.rows import Endpoint
from tokenrig.loadtest.workload.translation_chat import Fields
from tokenrig.loadtest.workload.translation_messages import as_message
from tokenrig.loadtest.workload.translation_responses import as_response

# Each takes messages and a row's fields, and raises a Flaw for what it can't carry over.
TRANSLATIONS: dict[Endpoint, Callable[[list[Fields], Fields], Fields]] = {
    "responses": as_response,
    "messages": as_message,
}
