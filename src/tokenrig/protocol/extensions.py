"""Fields beyond OpenAI's by which other servers, such as vLLM and llama.cpp, change a reply.

A remote is sent them as they came. Every other engine honours them, or refuses them by name.
"""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Conversation, Embedding, Generation, RepetitionPenalty, Sampling
from tokenrig.core.validation import locate
from tokenrig.protocol.body import Unsupported

_EMPTY: tuple[object, ...] = ("", [], {})
_OFF, _ON = (False,), (True,)
_MAX_CHOICES = 4096


def _each(names: str, remedy: str, neutral: tuple[object, ...] = _EMPTY) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), Unsupported(remedy, neutral))


_SAMPLERS = "Use temperature, top_p, top_k, min_p and the penalties."
_GRAMMARS = "Use response_format with a JSON schema, or guided_choice."
_PREFILL = "Write the whole prompt yourself, and send it to /v1/completions."
_CUT = "Shorten the input yourself: /tokenize counts its tokens."
_REFUSED = {
    **_each("guided_regex guided_grammar regex ebnf grammar structural_tag", _GRAMMARS),
    **_each("guided_whitespace_pattern grammar_string", _GRAMMARS),
    **_each("typical_p typ_p tfs_z tfs length_penalty guidance_scale num_beams", _SAMPLERS, (1,)),
    **_each("top_a mirostat mirostat_mode dry_multiplier xtc_probability", _SAMPLERS, (0,)),
    **_each("dynatemp_range smoothing_factor epsilon_cutoff eta_cutoff", _SAMPLERS, (0,)),
    **_each("no_repeat_ngram_size use_beam_search watermark", _SAMPLERS, (0,)),
    **_each("top_n_sigma", _SAMPLERS, (0, -1)),
    **_each("repeat_last_n", "The repetition penalty counts every token.", (-1, 64)),
    **_each("adaptive_target", _SAMPLERS, (-1,)),
    **_each("samplers logits_processors custom_logit_processor vllm_xargs nvext", _SAMPLERS),
    **_each("repetition_detection", _SAMPLERS),
    **_each("n_indent t_max_predict_ms", "Use stop or max_tokens.", (0, -1)),
    **_each("ban_eos_token", "Use logit_bias, or ignore_eos.", _OFF),
    **_each("system", "Send it as the first message, with the role system."),
    **_each("extra_body", "Give each of its fields at the top of the request."),
    **_each("options", "Give each option as a field of its own, under OpenAI's name."),
    **_each("min_tokens min_new_tokens", "Use ignore_eos with max_tokens.", (0,)),
    **_each("stop_token_ids stop_regex stop_sequences", "Use stop, with texts."),
    **_each("include_stop_str_in_output no_stop_trim", "Add stop_reason to the text.", _OFF),
    **_each("allowed_token_ids bad_words banned_strings", "Use logit_bias or guided_choice."),
    **_each("skip_special_tokens spaces_between_special_tokens", "Use logprobs.", _ON),
    **_each("prompt_logprobs", "Use echo with logprobs, on /v1/completions.", ()),
    **_each("n_probs top_n_tokens", "Use logprobs.", (0,)),
    **_each("return_token_ids return_tokens_as_token_ids", "Use /tokenize.", _OFF),
    **_each("n_cmpl", "Use n.", (1,)),
    **_each("truncate_prompt_tokens", _CUT, ()),
    **_each("transforms", _CUT),
    **_each("raw", _PREFILL, _OFF),
    **_each("documents data_sources prompt_embeds", "Put the text in a message."),
    **_each("lora lora_path adapter_id", "Merge the adapter, and serve that model."),
    **_each("plugins search_parameters", "Offer the model a function tool instead."),
    **_each("enable_search", "Offer the model a function tool instead.", _OFF),
    **_each("format", "Use response_format."),
    **_each("reasoning", "Use reasoning_effort."),
    **_each("thinking_budget thinking_token_budget", "Use reasoning_effort.", (-1,)),
    **_each("reasoning_budget thinking_budget_tokens", "Use reasoning_effort.", (-1,)),
    **_each("include_reasoning separate_reasoning", "Leave reasoning_content unread.", _ON),
    **_each("reasoning_format", "It comes in reasoning_content.", ("auto", "parsed", "deepseek")),
}
_REFUSED_IN_MESSAGES = _each("prefix partial", _PREFILL, _OFF)
_PREFIXES = "Put the model's own prefix, such as 'query: ', before each text."
_REFUSED_IN_EMBEDDINGS = {
    **_each("add_special_tokens", "Send token ids, if the model allows them.", _ON),
    **_each("input_type task prompt_name instruction", _PREFIXES),
    **_each("output_dimension", "Use dimensions.", ()),
    **_each("embed_dtype output_dtype", "Vectors are float32.", ("float", "float32")),
}


def with_extensions(request: Generation) -> Generation:
    """Puts what the request's extra fields ask for into the fields that engines read."""
    extra = request.extra
    _refuse(extra, _REFUSED)
    for index, fields in _part(extra, "messages").items():
        _refuse(fields, _REFUSED_IN_MESSAGES, f"messages[{index}].")
    for name in sorted(extra.keys() & _HONOURED.keys()):
        request = _HONOURED[name](request, extra[name], name)
    return request


def check_embedding_extensions(request: Embedding, *, truncates: bool) -> None:
    """`truncates` says whether the model cuts a long input. A request may ask for just that."""
    _refuse(request.extra, _REFUSED_IN_EMBEDDINGS | _truncation(truncates))


def check_normalization(request: Embedding, vectors: Vectors) -> None:
    """Refuses a normalization option that the model doesn't meet, which only a vector can show."""
    if request.extra:
        values = memoryview(vectors.rows[0]).cast("f")
        _refuse(request.extra, _normalization(math.isclose(math.hypot(*values), 1, abs_tol=0.01)))


def _truncation(truncates: bool) -> dict[str, Unsupported]:
    if truncates:
        remedy = "This model cuts a long input's end at its context. Leave the field out."
        return _each("truncate truncate_prompt_tokens", remedy, (True, "END", -1))
    remedy = "Leave it out, and set truncate = true for the model."
    return _each("truncate truncate_prompt_tokens", remedy, (False, "NONE"))


def _normalization(normalizes: bool) -> dict[str, Unsupported]:
    remedy = "Scale the vectors yourself."
    by_name = _each("normalize normalized use_activation", remedy, (normalizes,))
    return by_name | _each("embd_normalize", remedy, (2 if normalizes else -1,))


def _part(extra: Mapping[str, Any], name: str) -> dict[Any, dict[str, Any]]:
    """A list's extra fields, by index. A text completion may have anything under that name."""
    given = extra.get(name)
    items = given.items() if isinstance(given, dict) else ()
    return {index: fields for index, fields in items if isinstance(fields, dict)}


def _refuse(given: Mapping[str, Any], refused: Mapping[str, Unsupported], place: str = "") -> None:
    for name in sorted(given.keys() & refused.keys()):
        if given[name] is not None and given[name] not in refused[name].neutral:
            raise unsupported(place + name, refused[name].remedy)


def _read(value: object, shape: Any, param: str) -> Any:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"Invalid '{param}': {locate(error)[1][:300]}.", param=param) from None


def _check_unconstrained(request: Generation, param: str) -> None:
    if request.constrains_content:
        raise InvalidInput(
            f"'{param}' constrains the reply, and so does another field. Send only one.",
            param=param,
        )


def _choice(request: Generation, value: object, param: str) -> Generation:
    text = Annotated[str, Meta(min_length=1)]
    texts = _read(value, Annotated[tuple[text, ...], Meta(max_length=_MAX_CHOICES)], param)
    if not texts:
        return request
    _check_unconstrained(request, param)
    if request.tools and request.tool_choice != "none":
        raise unsupported(param, "It leaves no room for a call. Send it without tools.")
    return replace(request, allowed_replies=texts)


def _schema(request: Generation, value: object, param: str) -> Generation:
    """vLLM and SGLang also take the schema as JSON in a string."""
    try:
        value = msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        raise InvalidInput(f"'{param}' is not JSON. Send a schema.", param=param) from None
    _check_unconstrained(request, param)
    named = {"name": "reply", "schema": _read(value, dict[str, Any], param)}
    return replace(request, response_format={"type": "json_schema", "json_schema": named})


def _structured_outputs(request: Generation, value: object, param: str) -> Generation:
    for name, given in _read(value, dict[str, Any], param).items():
        inner = f"{param}.{name[:80]}"
        if given is None or given is False:
            continue
        if name == "choice":
            request = _choice(request, given, inner)
        elif name in ("json", "json_object"):
            request = _schema(request, given if name == "json" else {"type": "object"}, inner)
        else:
            raise unsupported(inner, "Use json, json_object or choice.")
    return request


def _limit(request: Generation, value: object, param: str) -> Generation:
    """llama.cpp's clients send -1 for none."""
    if (limit := _read(value, Annotated[int, Meta(le=2**63 - 1)], param)) < 0:
        return request
    if limit == 0:
        raise unsupported(param, "Use max_tokens, on /v1/completions.")
    smallest = min(limit, request.sampling.max_tokens or limit)
    return replace(request, sampling=replace(request.sampling, max_tokens=smallest))


def _repeat_penalty(request: Generation, value: object, param: str) -> Generation:
    given = Sampling(repetition_penalty=_read(value, RepetitionPenalty, param))
    return replace(request, sampling=request.sampling.over(given))


def _seed(request: Generation, value: object, param: str) -> Generation:
    seed = _read(value, Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)], param)
    return replace(request, seed=seed) if request.seed is None else request


def _do_sample(request: Generation, value: object, param: str) -> Generation:
    if _read(value, bool, param):
        return request
    return replace(request, sampling=replace(request.sampling, temperature=0))


def _add_special_tokens(request: Generation, value: object, param: str) -> Generation:
    """A text gets its start token, and a chat only what its template writes."""
    if _read(value, bool, param) == isinstance(request.prompts[0], Conversation):
        raise unsupported(param, "Send the prompt as token ids, to /v1/completions.")
    return request


def _thinking(request: Generation, value: object, param: str) -> Generation:
    """`enable_thinking` and `think` are true or false, and `thinking` has a type."""
    if value in ({"type": "enabled"}, {"type": "disabled"}):
        value = value == {"type": "enabled"}
    if not isinstance(value, bool):
        raise unsupported(param, "Use reasoning_effort.")
    prompts = tuple(
        replace(p, template_options={"enable_thinking": value} | p.template_options)
        if isinstance(p, Conversation)
        else p
        for p in request.prompts
    )
    return replace(request, prompts=prompts)


_HONOURED: dict[str, Callable[[Generation, object, str], Generation]] = {
    "guided_choice": _choice,
    "guided_json": _schema,
    "json_schema": _schema,
    "structured_outputs": _structured_outputs,
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"), _limit),
    **dict.fromkeys(("repeat_penalty", "rep_pen"), _repeat_penalty),
    "random_seed": _seed,
    "do_sample": _do_sample,
    "add_special_tokens": _add_special_tokens,
    **dict.fromkeys(("enable_thinking", "think", "thinking"), _thinking),
}

GENERATION_FIELDS = frozenset({*_REFUSED, *_HONOURED})
EMBEDDING_FIELDS = frozenset({*_REFUSED_IN_EMBEDDINGS, *_truncation(True), *_normalization(True)})
# Responses and Messages are translated, so no engine gets their extra fields.
REFUSED_IN_TRANSLATION = _REFUSED | _each(" ".join(_HONOURED), "Use /v1/chat/completions.")
