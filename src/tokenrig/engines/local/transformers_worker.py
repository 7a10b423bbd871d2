"""A worker that runs its model with PyTorch."""

from pathlib import Path
from typing import NoReturn

import torch

from tokenrig.backends.sizing_budget import Budget
from tokenrig.backends.transformers.model_kind import choose_task
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.local.transformers_worker_generator import load_generator
from tokenrig.engines.local.worker import Embedder, Generator, serve
from tokenrig.inference.messages import Load
from tokenrig.process.channel import Channel


def run(channel: Channel) -> None:
    """Entry point."""
    # A model's files have many ways to point the libraries at a pickle. All of them end here.
    torch.load = _refuse_pickle
    serve(channel, _load)


def _load(load: Load, budget: Budget) -> Generator | Embedder:
    settings, folder = load.settings, load.files.original
    assert folder is not None
    if choose_task(Path(folder), settings.source, settings.task) == "generate":
        return load_generator(load, budget)
    from tokenrig.engines.local.transformers_embedder import load_embedder

    return load_embedder(load, budget)


def _refuse_pickle(f: object, *_: object, **__: object) -> NoReturn:
    raise InvalidInput(
        f"{f} is pickled, which can run code and is never loaded. "
        "Use a safetensors version of the model."
    )
