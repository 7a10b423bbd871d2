// One reply in the playground: what it shows, and the messages that it adds to the chat.
"use strict";

class Reply {
  element = rig.make("article", "reply");
  calls = [];
  #status = rig.make("p", "quiet status", "Waiting for the first token…");
  #reasoning = Object.assign(rig.make("details", "reasoning"), { hidden: true });
  #thoughts = rig.make("p", "verbatim");
  #text = rig.make("p", "verbatim text");
  #measures = rig.make("p", "measures");
  #thinking = false;
  #loaded = false;

  constructor(model) {
    this.#reasoning.append(rig.make("summary", "", "Reasoning"), this.#thoughts);
    this.element.append(rig.make("p", "kicker", model), this.#status, this.#reasoning, this.#text, this.#measures);
    // Or a screen reader would start again at every token.
    this.element.ariaBusy = "true";
  }

  get begun() {
    return Boolean(this.#text.firstChild || this.#thoughts.firstChild || this.calls.length);
  }

  loading(still) {
    this.#loaded ||= still;
    this.#status.textContent = still ? "Loading the model…" : "Waiting for the first token…";
  }

  add({ content, refusal, reasoning_content: thought, tool_calls: calls }) {
    if (thought) {
      if (!this.#thinking) Object.assign(this.#reasoning, { hidden: false, open: true });
      this.#thinking = true;
      this.#thoughts.append(thought);
    }
    if (content || refusal || calls?.length) this.#fold();
    if (content || refusal) this.#text.append(content || refusal);
    for (const piece of calls ?? []) {
      const call = (this.calls[piece.index] ??= this.#open(piece));
      call.shown.append(piece.function?.arguments ?? "");
    }
    if (this.begun) this.#status.remove();
  }

  measure(watch, ending) {
    const { ttft, pace, unit, output, input } = watch.figures();
    const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
    const parts = [
      ttft !== undefined && ["TTFT ", `${number(ttft)} ms`, this.#loaded ? ", with the load" : ""],
      pace !== undefined && ["", number(pace), ` ${unit}/s`],
      input !== undefined && ["", number(input), " tokens in"],
      output > 0 && ["", number(output), ` ${output === 1 ? unit.slice(0, -1) : unit} out`],
      ending && ["Finish: ", ending, ""],
    ];
    this.#measures.replaceChildren(...parts.filter(Boolean).map(([before, value, after]) => {
      const part = rig.make("span", "");
      part.append(before, rig.make("b", "", value), after);
      return part;
    }));
  }

  /** The calls of a reply that is not `whole` may be cut off, so they can't be answered. */
  end(whole, error) {
    this.#fold();
    this.#status.remove();
    this.element.ariaBusy = null;
    if (error) this.#measures.before(Object.assign(rig.make("p", "notice bad", error.message), { role: "alert" }));
    this.calls = whole ? this.calls.filter(Boolean) : [];
    for (const call of this.calls) {
      const label = rig.make("label", "", `Result of ${call.name}`);
      label.append((call.result = Object.assign(rig.make("textarea", ""), { rows: 2 })));
      call.shown.after(label);
    }
    if (this.calls.length) this.#measures.before(rig.make("button", "button primary small results", "Send the results"));
  }

  /** While the next request is out, and after it has been answered. */
  lock(locked) {
    for (const call of this.calls) call.result.readOnly = locked;
    for (const button of this.element.querySelectorAll(".results")) button.hidden = locked;
  }

  messages() {
    const message = { role: "assistant", content: this.#text.textContent };
    if (this.#thoughts.firstChild) message.reasoning_content = this.#thoughts.textContent;
    if (!this.calls.length) return [message];
    message.tool_calls = this.calls.map(({ id, name, shown, extra }) => (
      { id, type: "function", function: { name, arguments: shown.textContent }, extra_content: extra }));
    return [message, ...this.calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result.value }))];
  }

  #fold() {
    if (this.#thinking) this.#reasoning.open = this.#thinking = false;
  }

  #open({ id, function: { name }, extra_content: extra }) {
    const [box, shown] = [rig.make("div", "call"), rig.make("pre", "")];
    box.append(rig.make("span", "badge", "tool call"), rig.make("code", "", name), shown);
    this.#measures.before(box);
    return { id, name, shown, extra };
  }
}
