"""Writes the command line that is equivalent to a saved test. Secrets appear as variables."""

import shlex
from collections.abc import Iterator

import msgspec

from tokenrig.console.context import ConsoleContext
from tokenrig.console.saved_tests.document import Test
from tokenrig.console.saved_tests.launch import bench_options, cluster_for, file_names
from tokenrig.console.targets.target import KEY_VARIABLE, Target, TargetWithSecrets, with_query
from tokenrig.console.uploads.upload_store import UploadStore
from tokenrig.loadtest.options import Options, flag

_QUERY_VARIABLE = "TARGET_QUERY"


class Command(msgspec.Struct, frozen=True):
    line: str
    # What each variable that the line reads must hold.
    variables: dict[str, str]
    # The files that the command expects in the working folder.
    files: list[str]


def command_for(test: Test, target: Target, context: ConsoleContext) -> Command:
    files = file_names(test, UploadStore(context))
    options = bench_options(test, TargetWithSecrets(target), files, cluster_for(test, context))
    command = "tokenrig capacity" if options.by else "tokenrig bench"
    words, variables = [f"{command} {shlex.quote(target.url)}"], {}
    if target.has_secret_query:
        url = shlex.quote(with_query(target.url, ""))
        words = [f'{command} {url}"${_QUERY_VARIABLE}"']
        variables[_QUERY_VARIABLE] = "the rest of the URL's query"
    words += _flags(options)
    if target.has_key:
        variable = "TOKENRIG_API_KEY" if target.served else KEY_VARIABLE
        words.append(f"--api-key-env {variable}")
        variables[variable] = "the key"
    for number, name in enumerate(target.header_names, 1):
        variable = f"TARGET_HEADER_{number}"
        words.append(f'--header {shlex.quote(f"{name}: ")}"${variable}"')
        variables[variable] = f"the value of {name}"
    return Command(" \\\n  ".join(words), variables, list(files.values()))


def _flags(options: Options) -> Iterator[str]:
    for field in msgspec.structs.fields(options):
        value = getattr(options, field.name)
        if field.name == "url" or value == field.default:
            continue
        if value is True:
            yield flag(field.name)
            continue
        for each in value if field.name == "slo" else [value]:
            yield f"{flag(field.name)} {shlex.quote(as_typed(each))}"


def as_typed(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(as_typed, value))
    if isinstance(value, dict):
        return msgspec.json.encode(value).decode()
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
