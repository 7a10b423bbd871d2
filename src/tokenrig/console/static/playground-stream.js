// Reads a streamed chat completion, and measures it as the load tester would.
"use strict";

/** The data of each server-sent event, wherever the reads split its lines or characters. */
async function* serverEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, data, afterReturn] = ["", [], false];
  for (let read; !(read = await reader.read()).done; ) {
    const text = afterReturn ? read.value.replace(/^\n/, "") : read.value;
    afterReturn = read.value.endsWith("\r");
    const lines = text.split(/\r\n|\r|\n/);
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) data.push(line.slice(5).replace(/^ /, ""));
      else if (!line && data.length) yield data.splice(0).join("\n");
    }
  }
}

/** Chunks until [DONE]. An error in the stream, or its early end, is thrown. */
async function* chatChunks(body) {
  try {
    for await (const data of serverEvents(body)) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  } catch (error) {
    // That is how a browser reports a connection that broke.
    if (!(error instanceof TypeError)) throw error;
  }
  throw new Error("The connection broke before the reply ended.");
}

class Stopwatch {
  chunks = 0;
  reasoned = false;

  constructor(start) {
    this.start = start;
  }

  saw(chunk, now) {
    const { delta, finish_reason: finish } = chunk.choices?.[0] ?? {};
    this.usage = chunk.usage ?? this.usage;
    this.finish = finish ?? this.finish;
    if (!(delta?.content || delta?.refusal || delta?.reasoning_content || delta?.tool_calls?.length)) return;
    this.reasoned ||= Boolean(delta.reasoning_content);
    this.first ??= now;
    this.last = now;
    this.chunks += 1;
  }

  /** What is unknown is undefined. The pace is 1 / TPOT, in chunks where there is no usage. */
  figures() {
    const tokens = this.usage?.completion_tokens ?? undefined;
    const hidden = this.reasoned ? 0 : (this.usage?.completion_tokens_details?.reasoning_tokens ?? 0);
    const later = (tokens === undefined ? this.chunks : tokens - hidden) - 1;
    const seconds = (this.last - this.first) / 1000;
    return {
      ttft: this.chunks ? this.first - this.start : undefined,
      pace: later > 0 && seconds > 0 ? later / seconds : undefined,
      unit: tokens === undefined ? "chunks" : "tokens",
      output: tokens ?? this.chunks,
      input: this.usage?.prompt_tokens ?? undefined,
    };
  }
}
