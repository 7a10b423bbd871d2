from tokenrig.core.events import Finish, Logprobs, Text, Timings, TokenLogprob, Usage
from tokenrig.core.reply import Reply


def test_interleaved_events_fold_into_their_choices():
    logprobs = Logprobs(1, TokenLogprob(b"\xf0\x9f", -1.0), (), 0)
    usage = Usage(3, 2, 0, Timings(0, 1, 2))
    reply = Reply(2)
    reply.add([Text(0, "a"), logprobs, Text(1, "x")])
    reply.add([Finish(1, "stop", "."), Text(0, "b"), Finish(0, "length"), usage])
    assert [(choice.text, choice.logprobs, choice.finish) for choice in reply.choices] == [
        ("ab", [], Finish(0, "length")),
        ("x", [logprobs], Finish(1, "stop", ".")),
    ]
    assert reply.usage == usage
