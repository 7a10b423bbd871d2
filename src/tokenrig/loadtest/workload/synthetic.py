"""Generates random prompts of a known length, which no prefix cache has seen."""

import math
import random
from collections.abc import Sequence
from itertools import count

from tokenrig.loadtest.rows import BLOCK_TOKENS

DEFAULT_INPUT_TOKENS = 128
# With fewer words than this, requests can't all begin differently.
MIN_OWN_TOKENS = 4

_TEXT = """
able about above account act action add after again age agent air all allow also always amount and
angle animal answer any apple area arm around art ask author away baby back bad bag balance ball
band bank bar base basic bear beat bed before begin being bell below best better between big bill
bird bit black block blood blue board boat body bone book border born both bottom box boy brain
bread break bridge bright brown build burn bus business but button buy call camera camp can cap
capital car card care case cat catch cause cell center chain chair change charge check chief child
choice circle city claim class clean clear clock close cloud club coat code cold color column come
common company complete control cook cool copy core corn cost could count country course court cover
craft create cross cup current cut cycle dark data date day deal deep degree design detail develop
direct distance doctor does dog door double down draft draw dream drive drop dry during each earth
east easy eat edge effect eight element else empty end energy engine enter entry equal even event
ever every example exit eye face fact fair faith fall family farm fast father feed feel feet few
field figure file fill film final find fine finger fire first fish fit five fix flag flat flight
floor flow flower fly focus fold follow food foot for force forest form forward found four frame
free fresh friend from front fruit fuel full fun future game gas gate general get girl give glass
goal going gold good grade grand grass gray great green ground group grow growth guard guide hair
half hall hand happy hard hat have head health heart heat heavy height help here high hill history
hold hole home hook hop horse host hot hour house how human ice image import income index inside
interest into iron issue item job join jump just keep key kind king know label land language large
last late later law layer lead leader leaf learn leave left leg length less letter level library
life lift light like limit line link list little live load local lock log long look loop loss lost
lot love low machine made magic mail main major make man many map mark market mass master match
matter maybe mean meat media medical member memory menu message metal method middle might mile mind
mine minute miss mix mode model modern money month moon more most mother motion mount mouse mouth
move movie much music must name nation native natural nature near neck need net network never new
news next night nine none normal north note nothing now number object off offer office often oil old
once one only open option orange order other our out outside over own owner pack page paid pair
panel paper parent park part party pass past path pattern pay peace pen people perfect perhaps
period person phone photo pick picture piece pipe place plain plan plane plant plate play player
please point policy pool poor port position post pot pound power practice present press pretty price
print private problem process product program project proof public pull pure purpose push put
quality quarter question quick quiet quite race radio rail rain raise range rank rate rather raw
reach read ready real really reason record red region remember repeat report rest result return
review rice rich ride right ring rise risk river road rock role roll room root rose round route row
rule run safe sale same sample sand save say scale scene school science score screen sea search
season seat second secret section see seed seen self sell send sense series service set seven shape
share sharp sheet shell shift ship shirt shop short shot should show side sight sign simple since
sing single site six size skill skin sky sleep slow small smart social soft sold solid some
something song soon sort sound source south space special speech speed spirit spot spring square
staff stage stand standard star start state station stay step stick still stock stone stop store
storm story stream street string strong student study style subject such sum sun support surface
sweet switch system table tail take talk target task tax team tell ten term test text than thank
that their them then there these they thin thing think third this those though thought three through
time tiny tip title today ton too tool top topic total touch tower town track trade train travel
tree trial trip true trust truth try tube turn two type under union unit until upon upper use usual
value very video view voice volume vote wait walk wall want war warm wash watch water wave way wear
weather web week weight well west what wheel when where which while white who why wide wife wild
will win wind window wine wing winter wire wise with within without woman wood word work worker
world worth would write writer wrong yard year yellow yes yet you young your zero zone
"""

WORDS = tuple(_TEXT.split())


class SyntheticPrompts:
    """Random words. The first few encode a serial number, so that no two texts begin alike.

    A text depends only on the seed, its level and its index in the level, and never on timing.
    """

    def __init__(self, words: Sequence[str], seed: int, levels: int) -> None:
        self._seed = seed
        chance = random.Random(seed)
        self._words = chance.sample(words, len(words))
        openings = len(words) ** MIN_OWN_TOKENS
        self._offset = chance.randrange(openings)
        # The step is coprime with the number of words, N. So any N consecutive serial numbers
        # differ in their first word, any N squared in their first two, and so on.
        self._step = _next_coprime(chance.randrange(openings), len(words))
        self._stride = _next_coprime(levels, len(words))

    def prefix(self, level: int, length: int) -> str:
        return self._text(level, length, length)

    def text(self, level: int, place: int, least: int, most: int) -> str:
        return self._text((place + 1) * self._stride + level, least, most)

    def blocks(self, ids: Sequence[int], length: int, tokens: int = BLOCK_TOKENS) -> list[str]:
        """The texts of the blocks that fit in `length`. An id always gives the same words."""
        sizes = (min(tokens, left) for left in range(length, 0, -tokens))
        return [self._text(-1 - id_, size, size) for id_, size in zip(ids, sizes, strict=False)]

    def _text(self, serial: int, least: int, most: int) -> str:
        chance = random.Random((self._seed << 64) + serial % 2**64)
        length = chance.randint(least, most) if most > least else least
        number = self._offset + self._step * serial
        opening = []
        for _ in range(min(length, MIN_OWN_TOKENS)):
            number, digit = divmod(number, len(self._words))
            opening.append(self._words[digit])
        return " ".join(opening + chance.choices(self._words, k=length - len(opening)))


def _next_coprime(least: int, other: int) -> int:
    return next(number for number in count(least) if math.gcd(number, other) == 1)
