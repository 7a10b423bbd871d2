"""How often a model finishes a small task as an agent: it calls, reads the result, and answers.

    python -m benchmarks.agent_loop http://127.0.0.1:8100/v1

Replies are greedy. A task is solved if a reply without a call holds the right fact, which is
invented, so that only a tool's result can supply it. The tasks were written by a model.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import openai

_MOST_TURNS = 4
_MOST_TOKENS = 120


class Lookup(NamedTuple):
    """A tool with one argument, whose results are found by a word in that argument."""

    name: str
    description: str
    argument: str
    results: Mapping[str, object]

    def declaration(self) -> Any:
        schema = {
            "type": "object",
            "properties": {self.argument: {"type": "string"}},
            "required": [self.argument],
        }
        function = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": function}

    def run(self, arguments: str) -> str:
        found = (value for word, value in self.results.items() if word in arguments.lower())
        result = next(found, {"error": f"no such {self.argument}"})
        return result if isinstance(result, str) else json.dumps(result)


class Task(NamedTuple):
    question: str
    tools: tuple[Lookup, ...]
    facts: tuple[str, ...]
    calls_needed: int = 1


WEATHER = Lookup(
    "get_weather",
    "Get the current weather in a city.",
    "city",
    {
        "bergen": {"temperature_c": 11, "sky": "rain"},
        "lima": {"temperature_c": 23, "sky": "clear"},
        "porto": {"temperature_c": 17, "sky": "fog"},
    },
)
PRICE = Lookup(
    "get_stock_price",
    "Get the latest price of a stock.",
    "ticker",
    {"acme": {"price_usd": 412.75}, "zorb": {"price_usd": 38.25}},
)
ORDER = Lookup(
    "get_order",
    "Look up an order by its id.",
    "order_id",
    {
        "5521": {"status": "shipped", "carrier": "Nordpost"},
        "7730": {"status": "shipped", "tracking_number": "TK904"},
    },
)
PARCEL = Lookup(
    "track_parcel",
    "Find where a parcel is, by its tracking number.",
    "tracking_number",
    {"tk904": {"location": "Leipzig"}},
)
PERSON = Lookup(
    "get_employee",
    "Get an employee's record by name.",
    "name",
    {
        "ines": {"extension": "4471", "manager": "Tomas Berg"},
        "tomas": {"extension": "9038", "manager": None},
        "mira": {"office_city": "Porto"},
    },
)
FILE = Lookup(
    "read_file",
    "Read a text file.",
    "path",
    {
        "config.ini": "[server]\nhost = localhost\nport = 6143",
        "todo.txt": "1. Repaint the boathouse\n2. Call the bank",
        "readme.txt": "The door code is not here. It is in door.txt.",
        "door.txt": "Door code: 80417",
    },
)
FLIGHT = Lookup(
    "get_flight", "Get a flight's status.", "flight_number", {"212": {"gate": "C47", "late": False}}
)
STOCK = Lookup(
    "check_inventory",
    "Count the units of a product in the warehouse.",
    "product",
    {"kettle": {"units": 86}, "toaster": {"units": 139}},
)
SEARCH = Lookup(
    "search_wiki",
    "Search the company's wiki.",
    "query",
    {"wi": "Guest network: the wifi password is maple-otter. It changes every spring."},
)
CALENDAR = Lookup(
    "list_events",
    "List the calendar's events on a day.",
    "day",
    {"fri": [{"time": "14:00", "title": "Pottery class"}]},
)
BOOK = Lookup(
    "find_book",
    "Find a book in the library's catalogue.",
    "title",
    {"salt": {"author": "Edda Varnhagen", "shelf": "R12"}},
)
BALANCE = Lookup(
    "get_balance", "Get the balance of a bank account.", "account", {"saving": "735.60 EUR"}
)

TASKS = (
    Task("What is the temperature in Bergen right now?", (WEATHER,), ("11",)),
    Task("How much does one share of ACME cost?", (PRICE,), ("412.75",)),
    Task("Which carrier is delivering my order 5521?", (ORDER,), ("Nordpost",)),
    Task("What is the phone extension of our employee Ines?", (PERSON,), ("4471",)),
    Task("Which port is set in the file config.ini?", (FILE,), ("6143",)),
    Task("Which gate does flight LH212 leave from?", (FLIGHT, WEATHER), ("C47",)),
    Task("How many kettles do we have in the warehouse?", (ORDER, STOCK), ("86",)),
    Task("Look up the guest wifi password in the wiki.", (SEARCH,), ("maple-otter",)),
    Task("What is in my calendar on Friday?", (CALENDAR, WEATHER), ("pottery",)),
    Task("Who wrote the book 'The Salt Orchard'?", (BOOK,), ("Varnhagen",)),
    Task("How much money is in my savings account?", (PRICE, BALANCE), ("735.6",)),
    Task("Read todo.txt and tell me the first item.", (FILE, SEARCH), ("boathouse",)),
    Task("Is it foggy or sunny in Porto, and how warm?", (FLIGHT, WEATHER, CALENDAR), ("17",)),
    # These need two calls, which may be made together.
    Task("What are the temperatures in Bergen and in Lima?", (WEATHER,), ("11", "23"), 2),
    Task("How many kettles and how many toasters are in stock?", (STOCK,), ("86", "139"), 2),
    Task(
        "Give me ZORB's stock price and Lima's temperature.", (PRICE, WEATHER), ("38.25", "23"), 2
    ),
    # In these, the second call needs the result of the first.
    Task("Look up order 7730, then tell me where its parcel is.", (ORDER, PARCEL), ("Leipzig",), 2),
    Task("Find who manages Ines, then get that manager's extension.", (PERSON,), ("9038",), 2),
    Task("Find Mira's office city, then get the temperature there.", (PERSON, WEATHER), ("17",), 2),
    Task("What is the door code? Start by reading readme.txt.", (FILE,), ("80417",), 2),
)


def attempt(client: openai.OpenAI, model: str, task: Task) -> tuple[str, list[str]]:
    """Returns how the task ended, and what the model said in each turn."""
    tools = {tool.name: tool for tool in task.tools}
    messages: list[Any] = [{"role": "user", "content": task.question}]
    said = []
    for turn in range(_MOST_TURNS):
        completion = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[tool.declaration() for tool in task.tools],
            temperature=0,
            max_tokens=_MOST_TOKENS,
        )
        reply = completion.choices[0].message
        if not reply.tool_calls:
            answer = reply.content or ""
            said.append(answer)
            if all(fact.lower() in answer.lower() for fact in task.facts):
                return "solved", said
            return ("wrong answer" if turn else "never called"), said
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            assert call.type == "function"
            said.append(call.function.name + call.function.arguments)
            result = tools[call.function.name].run(call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "never answered", said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the base URL of a server that has one model")
    client = openai.OpenAI(base_url=parser.parse_args().url, api_key="none", timeout=3600)
    model = client.models.list().data[0].id
    endings: dict[int, Counter[str]] = {}
    for task in TASKS:
        ending, said = attempt(client, model, task)
        endings.setdefault(task.calls_needed, Counter())[ending] += 1
        print(f"{ending:15}{task.question} {said}", flush=True)
    for calls, counts in endings.items():
        print(f"Of {counts.total()} tasks that need {calls} call(s): {dict(counts)}")


if __name__ == "__main__":
    main()
