"""Whether parsing a call takes time in step with its length.

    python -m benchmarks.parsing

One string argument of 100 KB, then of 1 MB, is fed four characters at a time, in every format.
"""

import argparse
import json
import statistics
import time

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.chat_format.tool_formats import VERSIONS
from tokenrig.chat_format.tool_formats.syntax import Format
from tokenrig.chat_format.tool_prompt import write_calls
from tokenrig.core.events import ToolCallArguments
from tokenrig.core.requests import Tool

LINE = "    if depth[i] < 3: print(\"shallow\", {i}, '\\t')  # 水深\n"
TOOL = Tool("save", parameters={"properties": {"text": {"type": "string"}}})
SIZES = (10**5, 10**6)


def seconds(format: Format, size: int) -> float:
    arguments = {"text": (LINE * (size // len(LINE) + 1))[:size]}
    text = write_calls(format.calls[0], [(TOOL.name, arguments)])
    pieces = [text[at : at + 4] for at in range(0, len(text), 4)]
    parser, read = ReplyParser(0, Expected(format, tools=(TOOL,))), []
    began = time.perf_counter()
    for piece in pieces:
        for event in parser.feed(piece):
            if type(event) is ToolCallArguments:
                read.append(event.text)
    read += [event.text for event in parser.end("stop") if type(event) is ToolCallArguments]
    took = time.perf_counter() - began
    if json.loads("".join(read)) != arguments:
        raise SystemExit(f"{format.name} gave other arguments than were written.")
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(f"{'format':16}{'100 KB, ms':>12}{'1 MB, ms':>12}{'ratio':>8}")
    for name, versions in VERSIONS.items():
        # Versions that share a kind of body share its reader.
        for version in {type(v.calls[0].body): v for v in versions}.values():
            pairs = [[seconds(version, size) for size in SIZES] for _ in range(rounds)]
            small, large = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
            ratio = statistics.median(long / short for short, long in pairs)
            print(f"{name:16}{small:12.0f}{large:12.0f}{ratio:8.1f}")


if __name__ == "__main__":
    main()
