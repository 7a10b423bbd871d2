// A test's form: which fields apply, uploads, the live command, and saving.
//
//   data-mode="load"                   on a select that decides which fields apply
//   data-when="load=users load=rate"   on a fieldset or an option that applies if any of these holds
"use strict";

(() => {
  const form = document.getElementById("test");
  const field = (name) => form.querySelector(`[name="${name}"]`);
  const applies = (name) => !field(name).matches(":disabled");
  // Not form.dataset, which is the field of that name.
  let id = form.getAttribute("data-id");
  const path = () => (id ? `/api/tests/${id}` : "/api/tests");
  let uploads = Promise.resolve();
  let refusedUploads = 0;
  let pause, preview;

  function showWhatApplies() {
    const holds = (condition) => {
      const [mode, value] = condition.split("=");
      const select = form.querySelector(`[data-mode=${mode}]`);
      return select.value === value && !select.matches(":disabled");
    };
    for (const part of [...form.querySelectorAll("option[data-when]"), ...form.querySelectorAll("fieldset[data-when]")]) {
      part.hidden = part.disabled = !part.dataset.when.split(" ").some(holds);
      if (part.disabled && part.selected) part.parentElement.selectedIndex = 0;
    }
  }

  function read() {
    const test = rig.read(form);
    const missing = (param, message) => Object.assign(new Error(message), { param });
    test.options.slo = test.options.slo?.split("\n").map((line) => line.trim()).filter(Boolean);
    for (const kind of ["dataset", "trace"]) {
      if (applies(kind) && !test[kind]) throw missing(kind, `Choose a file for the ${kind}.`);
    }
    if (applies("messages")) test.messages = readMessages();
    if (test.messages?.length === 0) throw missing("messages", "Add a message.");
    return test;
  }

  function complain(error) {
    rig.showProblem(error, form);
    const note = document.getElementById("problem");
    if (note.parentElement === form) form.querySelector(".follows").append(note);
    if (field(error.param)?.type === "hidden") note.parentElement.querySelector("textarea, input:not([hidden]), button")?.focus();
    note.scrollIntoView({ block: "nearest" });
  }

  async function showCommand() {
    const [line, needs, copy] = ["command", "command-needs", "copy"].map((each) => document.getElementById(each));
    preview?.abort();
    const { signal } = (preview = new AbortController());
    try {
      const test = read();
      const command = await rig.api("POST", `${path()}/command`, { ...test, name: test.name?.trim() ? test.name : "Untitled" }, signal);
      line.textContent = command.line;
      needs.textContent = [
        ...Object.entries(command.variables).map(([name, meaning]) => `Set ${name} to ${meaning}.`),
        ...command.files.map((name) => `It reads ${name}, which the saved test's page offers.`),
      ].join(" ");
      copy.disabled = false;
    } catch (error) {
      if (signal.aborted) return;
      line.textContent = error.message;
      needs.textContent = "";
      copy.disabled = true;
    }
    line.classList.toggle("stale", copy.disabled);
  }

  function changed() {
    showWhatApplies();
    clearTimeout(pause);
    pause = setTimeout(showCommand, 250);
  }

  /** One after another, so that images keep their order. Saving waits for them all. */
  function upload(files, kind, took, failed) {
    const query = { kind };
    if (kind !== "image") {
      query.encoding = field("options.encoding").value;
      query.columns = field("options.columns").value;
      query.endpoint = field("options.endpoint").value || field("target").selectedOptions[0].dataset.endpoint || "";
    }
    rig.clearProblem(form);
    for (const file of files) {
      uploads = uploads.then(async () => {
        try {
          took(await rig.api("POST", `/api/uploads?${new URLSearchParams({ ...query, name: file.name })}`, file));
        } catch (error) {
          refusedUploads += 1;
          failed?.();
          complain(Object.assign(error, { param: kind === "image" ? "messages" : kind }));
        }
        changed();
      });
    }
  }

  for (const picker of form.querySelectorAll("[data-kind]")) {
    const state = document.getElementById(`${picker.id}-state`);
    picker.onchange = () => {
      const before = state.textContent;
      if (!picker.files.length) return;
      state.textContent = "Uploading and checking…";
      const took = ({ id: stored, name, rows, warnings }) => {
        field(picker.dataset.kind).value = stored;
        state.textContent = [`${name}: ${rows.toLocaleString("en")} row${rows === 1 ? "" : "s"}.`, ...warnings].join("\n");
      };
      upload([...picker.files], picker.dataset.kind, took, () => {
        state.textContent = before;
        picker.value = "";
      });
    };
  }
  const readMessages = messageEditor((files, took) => upload(files, "image", took), changed);

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (form.ariaBusy === "true") return;
    form.ariaBusy = "true";
    try {
      const refusedBefore = refusedUploads;
      await uploads;
      if (refusedUploads > refusedBefore) return;
      rig.clearProblem(form);
      // If the run is then refused, another try changes this test and makes no second one.
      id = (await rig.api(id ? "PUT" : "POST", path(), read())).id;
      const run = event.submitter?.value === "run" && (await rig.api("POST", `${path()}/runs`));
      location.assign(run ? `/console/runs/${run.id}` : `/console/tests/${id}`);
    } catch (error) {
      complain(error);
    } finally {
      form.ariaBusy = null;
    }
  };
  // Enter in a field saves. Sending load takes a press of its own button.
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing || !event.target.matches("input:not([type=file])")) return;
    event.preventDefault();
    form.requestSubmit(form.querySelector("[value=save]"));
  };
  form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
  form.oninput = form.onchange = changed;
  // A search can't do without SLOs.
  form.querySelector("[data-mode=load]").onchange = ({ target }) => {
    if (target.value === "capacity") field("options.slo").closest("details").open = true;
  };
  showWhatApplies();
  showCommand();
})();
