// The playground's chat. It calls /v1 itself, so that no stream crosses the console's process.
"use strict";

(() => {
  const [log, composer, options, message, send, stop, clear, example] =
    ["log", "composer", "options", "message", "send", "stop", "clear", "example"].map((id) => document.getElementById(id));
  const EXAMPLE = {
    type: "function",
    function: {
      name: "get_weather",
      description: "Get the weather in a city.",
      parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
    },
  };
  // Each is what the person said, if anything, and the reply to it.
  let turns = [];
  // Of the request that is out.
  let controller = null;

  function request(text) {
    const { system, thinking, ...chosen } = rig.read(options);
    const said = (content) => (content ? [{ role: "user", content }] : []);
    const messages = [
      ...(system ? [{ role: "system", content: system }] : []),
      ...turns.flatMap((turn) => [...said(turn.text), ...turn.reply.messages()]),
      ...said(text),
    ];
    const template = thinking && { enable_thinking: thinking === "on" };
    return { ...chosen, messages, chat_template_kwargs: template, stream: true, stream_options: { include_usage: true } };
  }

  /** Gives a function that makes the log follow what is added, unless the person has scrolled up. */
  function follower() {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
    return () => atEnd && log.scrollTo({ top: log.scrollHeight });
  }

  function setBusy(next) {
    const focused = [send, stop, document.body].includes(document.activeElement);
    controller = next;
    [send.hidden, stop.hidden] = [Boolean(next), !next];
    if (focused) message.focus();
  }

  async function watchLoad(name, reply, signal) {
    for (let loading = true; loading; ) {
      await new Promise((done) => setTimeout(done, 250));
      if (reply.begun || signal.aborted) return;
      const { models } = await rig.api("GET", "/api/models", undefined, signal);
      loading = models.some((model) => model.id === name && model.state === "loading");
      reply.loading(loading);
    }
  }

  /** Returns the error that cut the reply short, if one did. */
  async function receive(body, reply, watch, signal) {
    let [frame, follow] = [0, null];
    try {
      const response = await rig.send("POST", "/v1/chat/completions", body, signal);
      for await (const chunk of chatChunks(response.body)) {
        watch.saw(chunk, performance.now());
        const delta = chunk.choices?.[0]?.delta ?? {};
        // Laying the page out at every chunk would slow the reading that is being timed.
        if (!frame) {
          follow = follower();
          frame = requestAnimationFrame(() => {
            frame = 0;
            reply.measure(watch);
            follow();
          });
        }
        reply.add(delta);
      }
    } catch (error) {
      return error;
    } finally {
      cancelAnimationFrame(frame);
      if (frame) follow();
    }
  }

  async function ask(text) {
    const [body, chat, earlier] = [request(text), turns, turns.at(-1)?.reply];
    const [said, reply] = [rig.make("p", "said", text), new Reply(body.model)];
    if (text) message.value = "";
    log.append(...(text ? [said] : []), reply.element);
    log.scrollTop = log.scrollHeight;
    earlier?.lock(true);
    setBusy(new AbortController());
    const { signal } = controller;
    // A failure here only costs the label. The request has its own.
    watchLoad(body.model, reply, signal).catch(() => {});
    const watch = new Stopwatch(performance.now());
    const error = await receive(body, reply, watch, signal);
    const stopped = error && signal.aborted;
    controller.abort();
    setBusy(null);
    if (chat !== turns) return;
    if (error && !reply.begun) {
      said.remove();
      reply.element.remove();
      earlier?.lock(false);
      message.value = [text, message.value].filter(Boolean).join("\n");
      if (!stopped) refuse(error);
      return;
    }
    turns.push({ text, reply });
    const follow = follower();
    reply.end(!error, !stopped && error);
    reply.measure(watch, stopped ? "stopped by you" : error ? "failed" : watch.finish);
    follow();
    if (document.activeElement === message && !message.value) reply.calls[0]?.result.focus();
  }

  function refuse(error) {
    const name = error.param?.match(/^\w+/)?.[0];
    const param = name === "chat_template_kwargs" ? "thinking" : name;
    rig.showProblem({ message: error.message, param }, options.elements[param] ? options : composer);
  }

  function submit(text) {
    if (controller || !options.reportValidity()) return;
    rig.clearProblem(options);
    ask(text).catch(refuse);
  }

  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (message.value.trim()) submit(message.value);
  });
  options.addEventListener("submit", (event) => event.preventDefault());
  options.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  log.addEventListener("click", (event) => event.target.matches(".results") && submit(""));
  addEventListener("keydown", (event) => {
    // Safari ends a composition before the key that ends it, which then has only this code.
    if (event.isComposing || event.keyCode === 229) return;
    if (event.key === "Escape") controller?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.target !== message) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  stop.addEventListener("click", () => controller?.abort());
  clear.addEventListener("click", () => {
    controller?.abort();
    turns = [];
    log.replaceChildren();
    rig.clearProblem(options);
    message.focus();
  });
  example.addEventListener("click", () => {
    try {
      const tools = [rig.read(options).tools ?? []].flat();
      const others = tools.filter((tool) => tool?.function?.name !== EXAMPLE.function.name);
      options.elements.tools.value = JSON.stringify([...others, EXAMPLE], null, 2);
    } catch (error) {
      refuse(error);
    }
  });
})();
