"""The reply of `/v1/responses`: an item for each block, and the events that build it."""

import contextlib
import secrets
import time
from typing import Any

import msgspec
from msgspec import UNSET

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Finish, Logprobs, ToolCallStart, Usage
from tokenrig.core.requests import Generation
from tokenrig.protocol.blocks import Block, BlockEncoder, is_object
from tokenrig.protocol.chat import ChatTokenLogprob, token_logprobs
from tokenrig.protocol.errors import detail_of
from tokenrig.protocol.replies import with_fields
from tokenrig.protocol.responses import shapes
from tokenrig.protocol.responses.request import (
    ReasoningOptions,
    ResponseRequest,
    TextFormat,
    TextOptions,
)
from tokenrig.protocol.responses.tools import SEARCH, InputReader, Origin

_STREAMS = {"text": "output_text", "refusal": "refusal", "reasoning": "reasoning_text"}


class _ChatCitation(msgspec.Struct):
    url_citation: shapes.UrlCitation


class ResponseEncoder(BlockEncoder):
    signs_after_text = True
    _response: shapes.ResponseObject

    def __init__(self, model: str, request: Generation, body: ResponseRequest) -> None:
        super().__init__(model, request)
        self._body = body
        self._request_tools = body.request_tools()
        self._sent = 0
        # The prefix of the open item's event names, and the fields that identify it in an event.
        self._stream = ""
        self._place: dict[str, Any] = {}
        self._scores: list[ChatTokenLogprob] = []
        self._input = InputReader()
        self._inputs: list[str] = []
        self._texts = 0
        self._cited = False

    def gathered(self) -> bytes:
        return msgspec.json.encode(self._final())

    def _final(self) -> object:
        theirs = self._remotes_fields() | {"usage": self._extras.usage}
        if self._cited:
            del theirs["annotations"]
        return with_fields(self._response, theirs)

    def _begin(self) -> None:
        body, request = self._body, self.request
        verbosity = body.text.verbosity if request.verbosity else None
        self._response = shapes.ResponseObject(
            id=_new_id("resp"),
            created_at=int(time.time()),
            model=self.model,
            output=[],
            instructions=body.instructions,
            metadata=body.metadata,
            max_output_tokens=body.max_output_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_logprobs=body.top_logprobs,
            tools=self._request_tools.kept,
            tool_choice=body.tool_choice or "auto",
            parallel_tool_calls=body.parallel_tool_calls is not False,
            text=TextOptions(body.text.format or TextFormat("text"), verbosity),
            reasoning=ReasoningOptions(request.reasoning_effort),
        )
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)

    def _open(self, block: Block) -> None:
        item: shapes.OutputItem
        if block.call is not None:
            item = self._call_item(block.call)
        elif block.kind == "reasoning":
            item = shapes.ReasoningItem([], id=_new_id("rs"))
        else:
            item = shapes.MessageItem([], id=_new_id("msg"))
        index = len(self._response.output)
        self._response.output.append(item)
        self._emit("response.output_item.added", output_index=index, item=item)
        self._place, self._scores = {"output_index": index, "item_id": item.id}, []
        if block.call is None and block.pieces:
            self._stream, self._place["content_index"] = _STREAMS[block.kind], 0
            self._emit("response.content_part.added", **self._place, part=self._part(block, ""))

    def _call_item(self, call: ToolCallStart) -> shapes.OutputItem:
        origin = self._request_tools.origins.get(call.name) or Origin(call.name)
        head = (call.id, origin.name, origin.namespace or UNSET)
        if origin.type == SEARCH:
            return shapes.SearchCallItem(call.id, id=_new_id("tsc"))
        if origin.type == "custom":
            self._stream, self._input, self._inputs = "custom_tool_call_input", InputReader(), []
            return shapes.CustomCallItem(*head, id=_new_id("ctc"))
        self._stream = "function_call_arguments"
        return shapes.FunctionCallItem(*head, id=_new_id("fc"))

    def _extend(self, block: Block, text: str, logprobs: list[Logprobs]) -> None:
        if block.kind == "text":
            scores = token_logprobs(logprobs)
            self._scores += scores
            self._of_item("delta", delta=text, logprobs=scores)
        elif isinstance(self._response.output[-1], shapes.CustomCallItem):
            self._extend_input(self._input.feed(text))
        elif not isinstance(self._response.output[-1], shapes.SearchCallItem):
            self._of_item("delta", delta=text)

    def _extend_input(self, text: str) -> None:
        if text:
            self._inputs.append(text)
            self._of_item("delta", delta=text)

    def _close(self, block: Block, *, cut: bool) -> None:
        item, text = self._response.output[-1], block.text
        if isinstance(item, shapes.CustomCallItem):
            self._extend_input(self._input.feed("", last=True))
            item.input = "".join(self._inputs)
            self._of_item("done", input=item.input)
        elif isinstance(item, shapes.FunctionCallItem):
            item.arguments = text
            self._of_item("done", name=item.name, arguments=text)
        elif isinstance(item, shapes.SearchCallItem):
            item.arguments = _embedded(text)
        elif block.pieces:
            item.content.append(part := self._part(block, text))
            if isinstance(part, shapes.OutputText):
                self._cite(part)
            fields = msgspec.structs.asdict(part)
            fields.pop("annotations", None)
            self._of_item("done", **fields)
            self._emit("response.content_part.done", **self._place, part=part)
        if isinstance(item, shapes.ReasoningItem):
            item.encrypted_content = block.signature or UNSET
        item.status = "incomplete" if cut else "completed"
        self._emit("response.output_item.done", output_index=self._place["output_index"], item=item)

    def _cite(self, part: shapes.OutputText) -> None:
        """Adds a remote's citations to the text, if the reply has just one text part.

        In the chat format, a citation's offsets count from the start of all the text.
        """
        self._texts += 1
        given = self._extras.message.get("annotations")
        if given and self._texts == 1 and all(block.kind != "text" for block in self._blocks):
            # Any other kind stays on the reply, as the remote wrote it.
            with contextlib.suppress(msgspec.ValidationError):
                cited = msgspec.convert(given, list[_ChatCitation])
                part.annotations, self._cited = [one.url_citation for one in cited], True

    def _part(self, block: Block, text: str) -> shapes.OutputPart:
        if block.kind == "text":
            return shapes.OutputText(text, self._scores)
        return shapes.OutputRefusal(text) if block.kind == "refusal" else shapes.ReasoningText(text)

    def _end(self, finish: Finish, usage: Usage) -> None:
        response = self._response
        response.usage, response.timings = shapes.ResponseUsage.of(usage), usage.timings or UNSET
        response.status = "incomplete"
        if finish.reason == "length":
            response.incomplete_details = shapes.IncompleteDetails("max_output_tokens")
        elif finish.reason == "content_filter":
            response.incomplete_details = shapes.IncompleteDetails("content_filter")
        else:
            response.status, response.completed_at = "completed", int(time.time())
        self._emit(f"response.{response.status}", response=self._final())

    def _fail(self, error: TokenrigError) -> None:
        detail, response = detail_of(error), self._response
        said = {"code": detail.code, "message": detail.message, "param": detail.param}
        self._emit("error", **said, error=detail)
        response.status, response.error = "failed", shapes.ResponseError("server_error", "")
        response.error.message = detail.message
        if error.code == "context_length_exceeded":
            # Codex compacts its conversation on this code.
            response.error.code = "context_length_exceeded"
        elif error.status < 500:
            response.error.code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
        # An item that never ended must not pass for a call to run.
        response.output = [item for item in response.output if item.status != "in_progress"]
        self._emit("response.failed", response=response)

    def _of_item(self, step: str, **fields: Any) -> None:
        self._emit(f"response.{self._stream}.{step}", **self._place, **fields)

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._send(name, shapes.ResponseEvent(name, self._sent, **fields))
        self._sent += 1


def _embedded(arguments: str) -> msgspec.Raw | str:
    """On one line, since a break would split the event."""
    if not is_object(arguments):
        return arguments
    return msgspec.Raw(msgspec.json.format(arguments, indent=0))


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
