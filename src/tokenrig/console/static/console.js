// Turns forms and buttons into calls of /api. A refusal is shown in place, so no input is lost.
//
//   data-api="POST /api/tests"   on a form, whose fields are the body, or on a button
//   data-then="/console/x/{id}"  where to go, filled in from the reply. Default: reload. "stay": nowhere
//   data-confirm="Delete it?"    asks first
//
// A form's submit button may override these. On success the element gets the event "answered".
// A field named "a.b" goes into the object a, and checkboxes named "a[]" into a list. An empty field
// is left out, and one with data-json is parsed.
"use strict";

const rig = (() => {
  const csrf = document.querySelector('meta[name="csrf-token"]')?.content;

  /** As fetch, but a refusal throws an Error with the server's message, and its param. */
  async function send(method, path, body, signal) {
    const raw = body instanceof Blob;
    const headers = { ...(csrf && { "x-csrf-token": csrf }) };
    if (body !== undefined && !raw) headers["content-type"] = "application/json";
    let response;
    try {
      response = await fetch(path, { method, headers, signal, body: raw ? body : JSON.stringify(body) });
    } catch (error) {
      if (signal?.aborted) throw error;
      throw new Error("The server does not answer. Check that it is running, and try again.");
    }
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    const message = error?.message ?? `The server answered ${response.status}.`;
    throw Object.assign(new Error(message), { param: error?.param, status: response.status });
  }

  const api = async (...request) => (await send(...request)).json();

  function valueOf(field) {
    if (field.type === "checkbox") return field.checked;
    if (field.value === "") return undefined;
    if (field.type === "number") return field.valueAsNumber;
    if (!("json" in field.dataset)) return field.value;
    try {
      return JSON.parse(field.value);
    } catch (error) {
      throw Object.assign(new Error(`This is not JSON: ${error.message}`), { param: field.name });
    }
  }

  function read(form) {
    const body = {};
    for (const field of form.elements) {
      if (!field.name || field.matches(":disabled, button, [type=radio]:not(:checked)")) continue;
      const path = field.name.replace(/\[\]$/, "").split(".");
      const key = path.pop();
      const holder = path.reduce((outer, name) => (outer[name] ??= {}), body);
      if (!field.name.endsWith("[]")) holder[key] = valueOf(field);
      else holder[key] = [...(holder[key] ?? []), ...(field.checked ? [field.value] : [])];
    }
    return body;
  }

  function make(tag, className, text) {
    return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
  }

  function clearProblem(form) {
    document.getElementById("alert").textContent = "";
    document.getElementById("problem")?.remove();
    for (const field of form?.querySelectorAll("[aria-invalid]") ?? []) field.ariaInvalid = null;
  }

  /** Beside the field that it names, else in the form, else in a corner of the window. */
  function showProblem(error, form) {
    clearProblem(form);
    if (!form) {
      document.getElementById("alert").textContent = error.message;
      return;
    }
    const note = Object.assign(make("p", "problem", error.message), { id: "problem", role: "alert" });
    const field = [...form.elements].find((each) => each.name && each.name === error.param);
    if (field?.closest(".field") && !field.closest("[hidden]")) {
      field.closest("details")?.setAttribute("open", "");
      field.closest(".field").append(note);
      field.ariaInvalid = "true";
      field.setAttribute("aria-errormessage", note.id);
      field.focus();
    } else {
      form.append(note);
      note.scrollIntoView({ block: "nearest" });
    }
  }

  function confirmed(question, verb) {
    const dialog = document.getElementById("confirm");
    dialog.querySelector("p").textContent = question;
    dialog.querySelector("[value=yes]").textContent = verb;
    dialog.returnValue = "";
    dialog.showModal();
    return new Promise((done) => (dialog.onclose = () => done(dialog.returnValue === "yes")));
  }

  async function act(element, form, button) {
    const { api: call, then, confirm } = { ...element.dataset, ...button?.dataset };
    if (element.ariaBusy === "true") return;
    if (confirm && !(await confirmed(confirm, button?.textContent ?? "Go on"))) return;
    element.ariaBusy = "true";
    clearProblem(form);
    try {
      const reply = await api(...call.split(" "), form ? read(form) : undefined);
      element.dispatchEvent(new CustomEvent("answered", { detail: reply, bubbles: true }));
      if (!then) location.reload();
      else if (then !== "stay") {
        location.assign(then.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(reply[name])));
      }
    } catch (error) {
      showProblem(error, form);
    } finally {
      element.ariaBusy = null;
    }
  }

  const format = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

  function localTimes() {
    for (const time of document.querySelectorAll("time")) time.textContent = format.format(new Date(time.dateTime));
  }
  localTimes();

  addEventListener("submit", (event) => {
    if (!event.target.dataset.api) return;
    event.preventDefault();
    act(event.target, event.target, event.submitter);
  });
  addEventListener("click", (event) => {
    const button = event.target.closest("button[data-api][type=button]");
    if (button) act(button, null, button);
    else if (event.target.id === "alert") clearProblem();
  });

  /** Calls `work` after each pause while the tab shows, until it returns false. */
  async function repeat(seconds, work) {
    for (let failing = false; ; ) {
      await new Promise((done) => setTimeout(done, 1000 * seconds));
      if (document.hidden) continue;
      try {
        if ((await work()) === false) return;
        if (failing) clearProblem();
        failing = false;
      } catch (error) {
        if (error.status === 401) return location.reload();
        failing = true;
        document.getElementById("alert").textContent = error.message;
      }
    }
  }

  return { send, api, read, make, showProblem, clearProblem, repeat, localTimes };
})();
