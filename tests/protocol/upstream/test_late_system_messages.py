from tokenrig.protocol.upstream.refusal_fixes import CHANGES

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}


def body_of(order):
    return {"messages": [{"role": ROLES[r], "content": str(n)} for n, r in enumerate(order)]}


def test_a_later_system_message_joins_the_users_text_in_its_place():
    (change,) = (change for change in CHANGES if change.name == "late system messages")
    sent = change.apply(body_of("suaduas"))["messages"]
    assert [(message["role"], message["content"]) for message in sent] == [
        ("system", "0"),
        ("user", "1"),
        ("assistant", "2"),
        ("user", "3\n\n4"),
        ("assistant", "5"),
        ("user", "6"),
    ]
    usual = body_of("sduu")
    assert change.apply(usual) is usual
