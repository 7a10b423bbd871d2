"""Drives a scheduler as the worker does, and keeps all that passes through it."""

import random
from dataclasses import dataclass, field

from tests.support.fake_backend import FakeBackend
from tokenrig.core.reply import Reply
from tokenrig.core.requests import Generation, Sampling, TokenIds
from tokenrig.inference.kv_cache import PrefixCache
from tokenrig.inference.messages import Failed
from tokenrig.inference.scheduler import Scheduler
from tokenrig.inference.sequence import create_sequences
from tokenrig.models.tokenizer import PromptTokenizer


def words(count, seed):
    """A prompt that shares nothing with another seed's, if both seeds are below 50."""
    chance = random.Random(seed)
    return [10 + seed % 50, *chance.choices(range(10, 60), k=count)][:count]


class ListedVocabulary:
    chat_template = tool_template = None

    def __init__(self, pieces, end_ids=(), added=None):
        self._pieces, self.size = pieces, len(pieces)
        self.end_ids, self.added, self.named_tokens = frozenset(end_ids), added or {}, {}

    def encode(self, text, *, add_start):
        known = (b" " + text.encode(), text.encode())
        return [self._pieces.index(piece) for piece in known if piece in self._pieces][:1]

    def piece(self, token):
        return self._pieces[token]


@dataclass
class Record:
    id: int
    sequences: list
    reply: Reply
    # For each choice, the logits that each of its tokens was chosen from.
    logits: list = field(default_factory=list)
    failure: object = None

    @property
    def texts(self):
        return [choice.text for choice in self.reply.choices]

    @property
    def tokens(self):
        """The first choice's prompt and reply."""
        return self.sequences[0].tokens

    @property
    def cached(self):
        return self.reply.usage.cached_tokens

    @property
    def done(self):
        return self.reply.usage is not None


class Rig:
    def __init__(
        self, backend, context, *, slots, batch_tokens, reuse=True, tokenizer=None, **more
    ):
        size = backend.vocabulary_size
        pieces = [b"%d," % token for token in range(size)]
        self.tokenizer = tokenizer or PromptTokenizer(
            ListedVocabulary(pieces, end_ids={2}), None, size
        )
        self.backend, self.context = backend, context
        self.cache = PrefixCache(backend, context, reuse=reuse)
        self.scheduler = Scheduler(
            backend, self.cache, self._receive, slots=slots, batch_tokens=batch_tokens, **more
        )
        self.records, self.batches, self.preempted = [], [], []
        forward = backend.forward

        def noted_forward(batch):
            rows = forward(batch)
            self.batches.append(list(batch))
            return rows

        backend.forward = noted_forward

    @property
    def computed(self):
        return sum(len(piece.tokens) for batch in self.batches for piece in batch)

    def ask(self, prompt, max_tokens=4, *, temperature=1, **options):
        prompts = (TokenIds(tuple(prompt)),)
        options = {"prompts": prompts, "seed": 0, "ignore_eos": True} | options
        sampling = Sampling(max_tokens=max_tokens, temperature=temperature)
        return self.submit(Generation(sampling=sampling, **options))

    def submit(self, request):
        id = len(self.records)
        record = Record(
            id, create_sequences(id, request, self.tokenizer, self.context), Reply(request.choices)
        )
        for sequence in record.sequences:
            record.logits.append(_watch(sequence.sampler))
        self.records.append(record)
        self.scheduler.add(record.sequences)
        return record

    def answer(self, *args, **options):
        record = self.ask(*args, **options)
        self.finish()
        return record

    def step(self, count=1):
        for _ in range(count):
            before = list(self.scheduler.running)
            self.scheduler.step()
            self.preempted += [s for s in before if s in self.scheduler.waiting]

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.busy:
                return
            self.step()
        raise AssertionError("The scheduler is going round in circles.")

    def _receive(self, message):
        if isinstance(message, Failed):
            assert self.records[message.id].failure is None
            self.records[message.id].failure = message.failure
            return
        for id, events in message.events:
            assert not self.records[id].done, "usage must come last"
            assert self.records[id].failure is None, "a failure must come last"
            self.records[id].reply.add(events)


def fake_rig(
    kind="rewindable", *, slots=4, max_seqs=None, capacity=1024, batch_tokens=64, **options
):
    more = {key: options.pop(key) for key in ("reuse", "speculation") if key in options}
    backend = FakeBackend(
        kind,
        capacity=capacity,
        max_seqs=max_seqs or slots + 8,
        batch_tokens=batch_tokens,
        **options,
    )
    return Rig(backend, capacity, slots=slots, batch_tokens=batch_tokens, **more)


def _watch(sampler):
    seen, choose = [], sampler.choose

    def noted_choose(logits):
        token = choose(logits)
        seen.append(logits.copy())
        return token

    sampler.choose = noted_choose
    return seen
