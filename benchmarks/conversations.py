"""How many tokens each turn of a tool conversation computes, through each API and its own SDK.

python -m benchmarks.conversations    # needs what `make test` installs
"""

import contextlib
import itertools

from benchmarks.servers import Server
from benchmarks.turns import TOKENRIG
from tests.support.conversations import APIS, TURNS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    rules = " ".join(f"Rule {number}: the port is open." for number in range(100, 464))
    home = {"TOKENRIG_HOME": "{folder}", "TOKENRIG_DATABASE_URL": ""}
    print("| API | First prompt | Each later one grows by | Of which computed |\n|---|--:|--:|--:|")
    with contextlib.closing(Server([*TOKENRIG, "serve", MODEL], variables=home)) as server:
        for api, conversation in APIS.items():
            with server.turn():
                # Its own first word, so that none finds another's turns in the cache.
                talk = conversation(server.url.removesuffix("/v1"), MODEL, f"{api}. {rules}")
                turns = list(itertools.islice(talk, TURNS))
            grown = [turn.read - last.read for last, turn in itertools.pairwise(turns)]
            computed = [turn.read - turn.cached for turn in turns[1:]]
            spans = (f"{min(counts)} to {max(counts)}" for counts in (grown, computed))
            print(f"| {api} | {turns[0].read} | {' | '.join(spans)} |", flush=True)


if __name__ == "__main__":
    main()
