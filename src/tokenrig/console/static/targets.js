// "Try it", and a target's form.
"use strict";

(() => {
  const form = document.getElementById("target");
  const time = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

  function notice(look, heading, ...lines) {
    const box = rig.make("div", `notice ${look}`);
    box.append(rig.make("strong", "", heading), ...lines.filter(Boolean).map((line) => rig.make("p", "", line)));
    return box;
  }

  function describe(trial) {
    if (!trial.ok) return notice("bad", `It failed (${trial.cause})`, trial.detail, trial.remedy);
    const first = trial.ttft_ms === null ? "" : `, the first token after ${time(trial.ttft_ms)}`;
    return notice("good", `It answered in ${time(trial.latency_ms)}${first}`, trial.reply);
  }

  async function tryIt(button) {
    if (button.ariaBusy === "true" || form?.reportValidity() === false) return;
    const place = button.closest(".card").querySelector(".trial");
    button.ariaBusy = "true";
    rig.clearProblem(form);
    place.replaceChildren(notice("", "Waiting for the reply…"));
    try {
      const draft = form ? { ...rig.read(form), id: form.dataset.id } : undefined;
      place.replaceChildren(describe(await rig.api("POST", button.dataset.try, draft)));
    } catch (error) {
      place.replaceChildren(...(form ? [] : [notice("bad", "Nothing was sent", error.message)]));
      if (form) rig.showProblem(error, form);
    } finally {
      button.ariaBusy = null;
    }
  }

  for (const button of document.querySelectorAll("[data-try]")) button.onclick = () => tryIt(button);
  form?.addEventListener("answered", ({ detail }) => {
    const query = new URLSearchParams((detail.dropped ?? []).map((secret) => ["dropped", secret]));
    location.assign(`/console/targets${query.size ? `?${query}` : ""}`);
  });
})();
