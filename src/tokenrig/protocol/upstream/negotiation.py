"""How one remote wants a request spelt, and how that is learnt from its refusals.

The gateway and the load tester both use this, each with its own way of sending:

    negotiation = Negotiation(quirks, route, body)
    while error := send(negotiation.body):
        if not negotiation.retry_after(error):
            raise negotiation.error
    quirks = negotiation.learnt(quirks)
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokenrig.core.errors import TokenrigError
from tokenrig.protocol import urls
from tokenrig.protocol.upstream import providers
from tokenrig.protocol.upstream.failures import TOO_LONG, quotes_request
from tokenrig.protocol.upstream.refusal_fixes import (
    CHANGES,
    LIMIT_OUT_OF_RANGE,
    LIMITS,
    NEWER_LIMIT,
    NO_EFFORT,
    OLDER_LIMIT,
    PREFERENCES,
    Change,
    Fields,
    limit_of,
    with_limit,
    without,
)
from tokenrig.protocol.urls import ApiAddress

# How often one request is sent again in another spelling.
MOST_RETRIES = 10

# Reasoning models refuse these fields. At these values, leaving them out changes nothing.
_NEUTRAL = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
# These codes blame the prompt or the model's output. A changed request might pass by chance, which
# would prove nothing about the change.
_CONTENT_REFUSAL = re.compile(
    r"content_(filter|policy)|invalid_prompt|(inspection|tool_use|validate|parse)_failed"
)
# A number that is not part of a model's name or of a date.
_NUMBER = re.compile(r"(?<![\w.-])(\d{1,3}(?:,\d{3}){1,2}|\d{1,9})(?![\w-]|\.\d)( \(exclusive)?")
# A smaller number in a refusal is a status, a position or a lower bound.
_MIN_CAP = 512
_NOT_STORED = "store=False"
_ABOUT_TOKENS = re.compile(r"tokens|(output|completion).?length", re.I)
_PROMPTS_COUNT = re.compile(
    r"\b(input|prompt|messages)(\W{1,3}(has|have|contains?|is|of|length|count|tokens)){0,3}"
    r"[ :=(]{1,3}\d[\d,]{0,12}"
    r"|\d[\d,]{0,12} (tokens )?((in|from|of) (the |your )?)?(input|prompt|messages)\b",
    re.I,
)


class ProviderQuirks(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is known about the requests that one model at one remote accepts.

    msgspec can store it or send it to another process.
    """

    reasoning: bool = False
    # Whether it is known to read both max_tokens and max_completion_tokens. Other servers may
    # ignore the newer name, and the reply would then have no limit.
    both_limits: bool = False
    # The changes that it needs, and those that it has been seen to do without. Each entry is a case
    # (see `Change.case`), or a change's name, which stands for all of its cases.
    needed: frozenset[str] = frozenset()
    needless: frozenset[str] = frozenset()
    # Changes that have saved a request without proving anything for others. They are tried first.
    suspected: frozenset[str] = frozenset()
    # Cases that have saved a request although no refusal named them. The refusal may have been a
    # passing one, so such a case is needed only once it has saved a later request too.
    guessed: frozenset[str] = frozenset()
    # The part of `needed` that comes from refusals, and so may prove wrong.
    inferred: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        address: ApiAddress,
        model: str | None,
        reasoning: bool | None = None,
        *,
        azure: bool = False,
    ) -> "ProviderQuirks":
        """What is known before any request. If `reasoning` is None, the model's name decides."""
        both_limits = reasoning is None and (azure or providers.is_openai(address))
        reasoning = providers.is_reasoning_name(model) if reasoning is None else reasoning
        needed = providers.needed_changes(address, model) | ({OLDER_LIMIT} if reasoning else set())
        needless = {_NOT_STORED} if azure or providers.is_openai(address) else set()
        return cls(reasoning, both_limits, frozenset(needed), frozenset(needless))

    def spell(self, route: str, body: Fields, preferences: Collection[str] = ()) -> Fields:
        """The body with the changes that this remote is known to need.

        `preferences` names the fields that the caller would rather lose than be refused.
        """
        return _spell(self, route, body, preferences).body

    def describe(self, route: str, body: Fields, preferences: Collection[str] = ()) -> list[str]:
        """What `spell` does to this body, as a clause for each change."""
        return _spell(self, route, body, preferences).words


class _Option(NamedTuple):
    """A change that could be made to a body, and the case of that body."""

    change: Change
    case: str | None


class _Spelling(NamedTuple):
    body: Fields
    words: list[str]
    options: list[_Option]
    made: list[_Option]


def _spell(
    quirks: ProviderQuirks,
    route: str,
    body: Fields,
    preferences: Collection[str],
    *,
    find_options: bool = False,
) -> _Spelling:
    """Makes the needed changes. With `find_options`, also lists those that are left to try."""
    words, options, made = [], [], []
    needed_names = {case.partition("=")[0] for case in quirks.needed}
    for change in CHANGES:
        if (
            not (find_options or change.name in needed_names)
            or (change.chat_only and route != urls.CHAT)
            or (change.name in PREFERENCES and change.name not in preferences)
            or (changed := change.apply(body)) is body
        ):
            continue
        detail = change.case(body)
        case = None if detail is None else change.name + detail
        if change.name in quirks.needed or case in quirks.needed:
            body = changed
            words.append(change.words)
            made.append(_Option(change, change.name if change.name in quirks.needed else case))
        else:
            options.append(_Option(change, case))
    # A refusal that names the limit's newer name is the mark of a reasoning model. A guess is not.
    if route == urls.CHAT and OLDER_LIMIT in quirks.needed - quirks.guessed:
        neutral = [name for name, value in _NEUTRAL.items() if body.get(name) == value]
        body = without(neutral, body)
        words += [f"{name} is left out where it asks for nothing" for name in neutral]
    return _Spelling(body, words, options, made)


class _Step(NamedTuple):
    options: list[_Option]
    # Whether the refusal pointed at it, and that refusal's text.
    named: bool
    said: str


class _Rollback(NamedTuple):
    """An attempt without some inferred changes, and the refusal that led to it."""

    options: list[_Option]
    named: bool
    refusal: TokenrigError


class Negotiation:
    """One request's search for a spelling that the remote takes. It sends nothing itself.

    Each retry adds one change: one that the refusal points at, or else the cheapest that is left.
    So the first success shows that its last change was needed, and only what has been shown is
    kept for other requests. A request that fails in the end teaches nothing.

    A cap on tokens is never kept. It may hold only for requests that are unstreamed, or have
    images, or are like this one in some other way, and would silently shorten the others' replies.
    """

    # What to tell the caller once there is nothing left to try.
    error: TokenrigError

    def __init__(
        self, quirks: ProviderQuirks, route: str, body: Fields, preferences: Collection[str] = ()
    ) -> None:
        self._quirks = quirks
        self._route, self._given, self._preferences = route, body, preferences
        self._steps: list[_Step] = []
        self._tried: set[str] = set()
        self.retries = 0
        self._has_guessed = False
        self._rollback: _Rollback | None = None
        self._rolled_back: list[list[_Option]] = []
        self._undone: set[str | None] = set()
        self._cap: int | None = None
        self._cap_said: str | None = None
        self._limitless = False
        self._respell()

    @property
    def body(self) -> Fields:
        """What to send now."""
        return self._spelling.body

    @property
    def changes(self) -> list[str]:
        """How `body` differs from the one that was given, as a clause for each change."""
        return self._spelling.words

    @property
    def unmet(self) -> tuple[str, ...]:
        """The preferences that `body` no longer asks for."""
        given, body = self._given, self.body
        return tuple(p for p in self._preferences if p in given and body.get(p) != given[p])

    def retry_after(self, refusal: TokenrigError) -> bool:
        """Takes the failure of `body`, and says whether there is now another body to send."""
        if refusal.status not in (400, 422):
            self.error = refusal
            return False
        refusal = self._settle_rollback(refusal)
        too_long = refusal.code == TOO_LONG
        # A guess can cause a refusal of its own, which would only mislead the caller.
        if not (self._has_guessed or self._limitless) or (too_long and not self._limitless):
            self.error = refusal
        if self.retries == MOST_RETRIES or _CONTENT_REFUSAL.search(refusal.code or ""):
            return False
        said = _said(refusal)
        if too_long:
            found = self._drop_limit(said)
        else:
            found = self._lower_cap(said) or self._change(refusal)
        if found:
            self.retries += 1
            self._respell()
        return found

    def learnt(self, quirks: ProviderQuirks) -> ProviderQuirks:
        """Adds to `quirks` what the success of `body` proves for other requests."""
        taken = {case or change.name for change, case in self._spelling.options}
        needless = quirks.needless | taken
        suspected, guessed = set(quirks.suspected), set(quirks.guessed)
        proved: set[str] = set()
        for step, following in zip(self._steps, [*self._steps[1:], None], strict=False):
            helped = following is None or (step.named and following.said != step.said)
            if not helped or len(step.options) > 1:
                continue
            ((change, case),) = step.options
            if step.named and change.name == OLDER_LIMIT:
                case = change.name
            # If the remote has taken the same from another request, the fault was this one's.
            if case is None or case in needless or (change.lossy and not step.named):
                suspected.add(change.name)
            elif step.named:
                proved.add(case)
                guessed.discard(case)
            # Requests that were under way together may all have met the same passing refusal, so
            # only one that began after the first guess can confirm it.
            elif case in self._quirks.guessed:
                proved.add(case)
            else:
                suspected.add(change.name)
                guessed.add(case)
        return replace(
            quirks,
            needed=(quirks.needed - self._undone) | proved,
            needless=needless,
            suspected=frozenset(suspected),
            guessed=frozenset(guessed),
            inferred=(quirks.inferred - self._undone) | proved,
        )

    def as_sent(self) -> ProviderQuirks:
        """The quirks with every change of `body`, proved or not, for requests that are alike."""
        names = {change.name for step in self._steps for change, _ in step.options}
        named = {step.options[0].change.name for step in self._steps if step.named}
        needed, guessed = self._quirks.needed - self._undone, self._quirks.guessed
        return replace(self._quirks, needed=needed | names, guessed=(guessed | names) - named)

    def _respell(self) -> None:
        spelt = _spell(
            self.as_sent(), self._route, self._given, self._preferences, find_options=True
        )
        if self._limitless:
            words = [*spelt.words, "the limit on tokens is left to the room in the context"]
            spelt = _Spelling(without(LIMITS, spelt.body), words, [], spelt.made)
        elif self._cap and (cut := with_limit(self._cap, spelt.body)) is not spelt.body:
            words = [*spelt.words, f"the limit on tokens is cut to {self._cap}"]
            spelt = spelt._replace(body=cut, words=words)
        self._spelling = spelt

    def _drop_limit(self, said: str) -> bool:
        """Leaves the token limit out, if a refusal for length mentions it.

        The prompt may fit although the prompt and the limit together don't. With no limit, a chat's
        reply ends when the context is full at the latest.
        """
        if self._route != urls.CHAT or limit_of(self.body) not in _numbers(said):
            return False
        self._limitless = True
        return True

    def _lower_cap(self, said: str) -> bool:
        """Lowers the token limit to the highest number below it that the refusal mentions."""
        if said == self._cap_said:
            # The same refusal came again, so that number was not a cap.
            self._cap = None
            self._respell()
            return False
        limit = limit_of(self.body) or 0
        numbers = _numbers(_PROMPTS_COUNT.sub(" ", said))
        lower = [number for number in numbers if _MIN_CAP <= number < limit]
        if not (lower and _ABOUT_TOKENS.search(said)):
            return False
        self._cap, self._cap_said = max(lower), said
        return True

    def _change(self, refusal: TokenrigError) -> bool:
        said = _said(refusal)
        left = [option for option in self._spelling.options if self._may_try(option.change, said)]
        if named := _named(left, said):
            return self._add(named[:1], said, named=True)
        inferred = [o for o in self._spelling.made if o.case in self._quirks.inferred]
        if any(self._undo([one], refusal, named=True) for one in _named(inferred, said)):
            return True
        if (last := self._steps[-1:]) and _is_added_guess(last[0]):
            self._steps.pop()
        if self._blames_the_caller(refusal.param):
            return False
        return (
            self._undo(inferred, refusal)
            or self._add(self._guess(left), said)
            or any(self._undo([one], refusal) for one in inferred)
        )

    def _add(self, options: list[_Option], said: str, *, named: bool = False) -> bool:
        if options:
            self._has_guessed |= not named
            self._tried.update(change.name for change, _ in options)
            self._steps.append(_Step(options, named, said))
        return bool(options)

    def _undo(self, options: list[_Option], refusal: TokenrigError, *, named: bool = False) -> bool:
        """Tries without changes inferred from other requests, which may be the cause here."""
        if not options or options in self._rolled_back:
            return False
        self._rolled_back.append(options)
        self._rollback = _Rollback(options, named, refusal)
        self._undone.update(case for _, case in options)
        return True

    def _settle_rollback(self, refusal: TokenrigError) -> TokenrigError:
        """Redoes the undone changes unless undoing helped. Returns the refusal to act on."""
        rollback, self._rollback = self._rollback, None
        if rollback is None or (rollback.named and not _named(rollback.options, _said(refusal))):
            return refusal
        self._undone.difference_update(case for _, case in rollback.options)
        self._respell()
        return rollback.refusal

    def _may_try(self, change: Change, said: str) -> bool:
        if change.name in (OLDER_LIMIT, NEWER_LIMIT):
            renamed = not self._tried.isdisjoint((OLDER_LIMIT, NEWER_LIMIT))
            return not (renamed or LIMIT_OUT_OF_RANGE.match(said))
        return change.name not in self._tried

    def _blames_the_caller(self, param: str | None) -> bool:
        field = re.split(r"[.\[]", param or "")[0]
        return field in self.body and field not in ("messages", "tools", "stream", *LIMITS)

    def _guess(self, left: list[_Option]) -> list[_Option]:
        quirks = self._quirks
        reasons = OLDER_LIMIT in quirks.needed or OLDER_LIMIT in self._tried
        left = [o for o in left if o.change.guessed and (reasons or o.change.name != NO_EFFORT)]
        if _NOT_STORED in quirks.needless:
            # A remote that knows the field might store the conversation if it were left out.
            left = [option for option in left if option.case != _NOT_STORED]
        suspected = [option for option in left if option.change.name in quirks.suspected]
        unknown = [o for o in left if (o.case or o.change.name) not in quirks.needless]
        if self.retries < MOST_RETRIES - 1 and (first := (suspected or unknown)[:1]):
            return first
        # The last try leaves out at once all that costs the caller little.
        return [option for option in left if not (option.change.lossy or option.change.adds)]


def _said(refusal: TokenrigError) -> str:
    param = refusal.param or ""
    return param if quotes_request(refusal.message) else f"{param} {refusal.message}"


def _named(options: list[_Option], said: str) -> list[_Option]:
    return [option for option in options if re.search(option.change.named_by, said, re.I | re.S)]


def _is_added_guess(step: _Step) -> bool:
    return not step.named and step.options[0].change.adds


def _numbers(text: str) -> list[int]:
    return [int(found[1].replace(",", "")) - bool(found[2]) for found in _NUMBER.finditer(text)]
