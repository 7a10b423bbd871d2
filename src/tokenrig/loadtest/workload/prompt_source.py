"""Gets a run's prompts ready, and checks them against its options, before any request is sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tokenrig.config.values import typed_path
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.options import Options, read_columns
from tokenrig.loadtest.plan import Plan
from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.tokenizer import Tokenizer
from tokenrig.loadtest.workload.dataset_cache import Contents, write_dataset_cache
from tokenrig.loadtest.workload.synthetic import WORDS
from tokenrig.protocol.secrets import Secrets


@dataclass(frozen=True)
class PromptSource:
    settings: Settings
    secrets: Secrets
    tokenizer: Tokenizer | None
    words: Sequence[str]
    # The number of rows in the dataset or the trace.
    rows: int | None
    warnings: list[str]


def gather(plan: Plan, folder: Path) -> PromptSource:
    options, settings = plan.options, plan.settings
    warnings: list[str] = []
    contents, turns = None, settings.turns or 1
    makes_up = settings.prompt is None
    if source := settings.dataset or settings.trace:
        contents = _read(typed_path(source), plan, folder, warnings)
        warnings += _unused(options, contents, source)
        turns = min(settings.turns or 10**9, contents.longest_conversation)
        settings = replace(settings, dataset_digest=contents.digest)
        if not contents.without_prompt:
            settings = replace(settings, input_tokens=None, prefix_tokens=None)
        makes_up = bool(contents.made_up or (makes_up and contents.without_prompt))
    if settings.think_time_s and not settings.concurrency and turns == 1:
        raise InvalidInput(
            "With --rate or --trace, --think-time is the pause between a conversation's turns, "
            "and there are none. Give --turns, or leave it out."
        )
    if settings.rate and turns > 1:
        warnings.append("--rate counted conversations. Their later turns came on top of it.")
    tokenizer = Tokenizer(settings.tokenizer) if settings.tokenizer else None
    words = tokenizer.single_tokens(WORDS) if tokenizer and makes_up else WORDS
    secrets = plan.secrets.joined(Secrets.of(contents.secrets if contents else ()))
    return PromptSource(
        settings, secrets, tokenizer, words, contents.rows if contents else None, warnings
    )


def _read(path: Path, plan: Plan, folder: Path, warnings: list[str]) -> Contents:
    from tokenrig.loadtest.datasets.reader import read_rows

    rows = read_rows(
        plan.files / path if plan.files else path,
        shown_as=path,
        encoding=plan.options.encoding,
        columns=read_columns(plan.options.columns),
        endpoint=plan.settings.endpoint,
        timed=plan.settings.trace is not None,
        by_turn=plan.settings.turns is not None,
        note=warnings.append,
    )
    try:
        return write_dataset_cache(folder, rows)
    except OSError as error:
        raise TokenrigError(
            f"Cannot keep the rows of {path} in {folder}: {error.strerror}. Free some space, or "
            "set TOKENRIG_HOME to a folder on another disk."
        ) from None


def _unused(options: Options, contents: Contents, source: str) -> Iterator[str]:
    """Refuses options that have no effect with this file, and warns of those that it overrides."""
    prompts = options.given("prompt", "input_tokens", "prefix_tokens")
    if prompts and not contents.without_prompt:
        raise InvalidInput(f"Every row of {source} has its own prompt. Leave {prompts[0]} out.")
    if (options.turns or 1) > 1 and contents.longest_conversation == 1:
        raise InvalidInput(f"{source} holds no conversation of several turns. Leave --turns out.")
    if options.max_tokens is not None and contents.with_limit:
        yield (
            f"{contents.with_limit:,} of the {contents.turns:,} prompts in {source} have an output "
            "length of their own, which was used instead of --max-tokens."
        )
