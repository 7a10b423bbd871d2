"""How each family of models writes calls and reasoning: the values of `tool_format`."""

import functools
from dataclasses import replace

from tokenrig.chat_format.tool_formats import (
    deepseek,
    function_tag,
    gemma,
    glm,
    harmony,
    hermes,
    kimi,
    llama,
    mistral,
    pythonic,
    qwen_xml,
    rubra,
)
from tokenrig.chat_format.tool_formats.syntax import Format

_FAMILIES = (
    *(hermes, qwen_xml, llama, function_tag, pythonic, rubra),
    *(mistral, deepseek, glm, kimi, harmony, gemma),
)
VERSIONS: dict[str, tuple[Format, ...]] = {
    family.VERSIONS[0].name: family.VERSIONS for family in _FAMILIES
}


@functools.cache
def any_version(name: str) -> Format:
    """Writes as the first version does and reads them all, for a model whose own is unknown."""
    versions = VERSIONS[name]
    return replace(
        versions[0],
        calls=tuple(call for version in versions for call in version.calls),
        thoughts=tuple(dict.fromkeys(t for version in versions for t in version.thoughts)),
        ignored=tuple(marker for version in versions for marker in version.framing),
    )
