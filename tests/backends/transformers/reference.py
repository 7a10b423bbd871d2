"""Loads a model as the worker does, and compares what the scheduler gets with `generate`."""

import numpy as np
import torch
import transformers

from tests.inference.rig import Rig, words
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.config.settings import ModelSettings
from tokenrig.engines.prepare_process import prepare_for
from tokenrig.engines.transformers.worker import load_generator
from tokenrig.inference.messages import Load


def load(source, budget=None, **options):
    settings = ModelSettings(str(source), engine="transformers", **options)
    return load_generator(Load(settings, prepare_for(settings), 1, None), budget or MemoryBudget())


def rig_for(generator, batch_tokens=24, **options):
    backend, slots = generator.backend, generator.info.slots
    return Rig(backend, backend.context, slots=slots, batch_tokens=batch_tokens, **options)


def crowd(rig, prompt=words, reply=10):
    """Different lengths, joining mid-flight, a shared prefix, and a second turn."""
    shared = prompt(20, 1)
    first = rig.ask(shared + prompt(9, 2), reply, temperature=0)
    rig.ask(prompt(1, 3), reply + 4, temperature=0)
    rig.step(3)
    rig.ask(shared + prompt(3, 4), reply, temperature=0)
    rig.ask(prompt(33, 5), reply, temperature=0)
    rig.finish()
    rig.answer(first.tokens + prompt(4, 6), 3, temperature=0)
    return rig.records


class Reference:
    def __init__(self, folder, loader=transformers.AutoModelForCausalLM, **options):
        self.model = loader.from_pretrained(folder, dtype=torch.float32, **options)
        self.model.generation_config = transformers.GenerationConfig()

    def generate(self, prompt, count):
        """The prompt with its greedy reply, and the logits behind each new token."""
        ids = torch.tensor([prompt])
        result = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return result.sequences[0].tolist(), torch.cat(result.logits).numpy()

    def scores(self, prompt):
        """The logprob of each token but the first."""
        ids = torch.tensor([prompt])
        with torch.no_grad():
            every = self.model(ids).logits[0, :-1].log_softmax(-1)
        return every.gather(1, ids[0, 1:, None])[:, 0].numpy()

    def check_scoring(self, rig, prompt, tolerance=1e-3):
        """Cold, and then with a prefix whose scores are known."""
        for tokens in (prompt, prompt[:-9] + prompt[:5]):
            record = rig.answer(tokens, 2, echo=True, top_logprobs=1)
            given = [entry.chosen.logprob for entry in record.reply.choices[0].logprobs[1:]]
            np.testing.assert_allclose(given, self.scores(record.tokens), atol=tolerance)
        return record

    def check(self, *records):
        for record in records:
            assert record.failure is None
            count = record.reply.usage.output_tokens
            tokens, logits = self.generate(record.tokens[:-count], count)
            assert record.tokens == tokens
            np.testing.assert_allclose(record.logits[0], logits, atol=1e-3 * logits.std())
