"""Prompts that a small model answers at length, and a text that it edits."""

import random

from tokenizers import Tokenizer

_THINGS = (
    "river garden winter letter mountain doctor window market island teacher bridge forest "
    "kitchen storm castle farmer train mirror village candle ocean soldier library horse desert "
    "clock artist harbor basket engine valley queen ladder school bottle shadow tower rabbit"
)
_STORY = ". Write a very long story, in ten chapters, about all these things. Begin with Chapter 1."
_LETTER = (
    "Dear Mr Brown,\n\n"
    "Thank you for you letter of last week. We has received the parcel that you sent on Monday, "
    "but two of the six cups was broken when we opened the box. The plates and the teapot is in "
    "good condition, and we are very happy with there colour.\n\n"
    "Could you please sends us two new cups before the end of the month? Our shop open again on "
    "the first of May, and we would like to shows the whole set in the window. If the cups are no "
    "longer in stock, we would prefers a refund.\n\n"
    "I has attached a photo of the box and a copy of the invoice. Please let me knows if you need "
    "anything else from us.\n\n"
    "Kind regards,\nAnna Weber"
)


def story(chance: random.Random, tokenizer: Tokenizer, tokens: int) -> str:
    """Of that many tokens, and unlike any other from its first words on."""
    words = chance.choices(_THINGS.split(), k=tokens)
    while len(tokenizer.encode(" ".join(words) + _STORY, add_special_tokens=False)) > tokens:
        words.pop()
    return " ".join(words) + _STORY


def edit(chance: random.Random) -> str:
    """The number keeps a server from finding the prompt in its cache."""
    number = chance.randrange(1000, 10000)
    return f"Task {number}. Fix the grammar mistakes in the following text:\n\n{_LETTER}"
