// Keeps the pages of runs up to date.
//
//   data-watch="URL"   asks it, or this page, every data-every seconds
//   data-state         if the answer's differs, the page is loaded again
//   data-live          otherwise these elements are replaced by the answer's of the same id
"use strict";

(() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const ticked = () => all("[form=compare]:checked");

  function dress() {
    rig.localTimes();
    const form = document.getElementById("compare");
    if (!form) return;
    const count = ticked().length;
    form.querySelector("button").disabled = count < 2;
    form.querySelector("button").classList.toggle("primary", count > 1);
    document.getElementById("chosen").textContent = count > 1 ? `${count} ticked` : "Tick two or more";
  }

  const shown = new Map(all("[data-live]").map((part) => [part.id, part.outerHTML]));

  function replace(part) {
    if (shown.get(part.id) === part.outerHTML) return;
    shown.set(part.id, part.outerHTML);
    const [old, focused, boxes] = [document.getElementById(part.id), document.activeElement, ticked()];
    const left = old?.querySelector(".sheet")?.scrollLeft;
    old?.replaceWith(part);
    part.querySelector(".sheet")?.scrollTo({ left });
    for (const box of boxes) Object.assign(document.getElementById(box.id) ?? {}, { checked: true });
    if (!focused.isConnected) focusOn(nameOf(focused));
  }

  // Most controls have no id, but each says where it leads or what it does.
  const controls = () => all("a, button, summary, input, select");
  const nameOf = (control) => control.id || `${control.getAttribute("href")} ${control.textContent.trim()}`;
  const focusOn = (name) => controls().find((each) => nameOf(each) === name)?.focus({ preventScroll: true });

  function reloadInPlace() {
    const focus = controls().includes(document.activeElement) ? nameOf(document.activeElement) : null;
    history.replaceState({ place: { top: scrollY, focus, menu: all(".menu[open]").length > 0 } }, "");
    location.reload();
  }

  function backInPlace() {
    const place = history.state?.place;
    if (!place) return;
    history.replaceState(null, "");
    for (const menu of all(".menu")) menu.open = place.menu;
    focusOn(place.focus);
    scrollTo({ top: place.top });
  }

  async function update({ watch, state }) {
    // The button that asked must still be there when the question is answered.
    if (document.querySelector("dialog[open]")) return true;
    const response = await rig.send("GET", watch || location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (page.querySelector("[data-state]")?.dataset.state !== state) {
      reloadInPlace();
      return false;
    }
    page.querySelectorAll("[data-live]").forEach(replace);
    dress();
    if (typeof drawPlots === "function") await drawPlots(page);
    return true;
  }

  addEventListener("change", dress);
  addEventListener("pageshow", dress);
  addEventListener("submit", (event) => {
    if (event.target.id !== "compare") return;
    event.preventDefault();
    // The oldest comes first, as the baseline.
    const runs = ticked().reverse().map((box) => ["run", box.value]);
    location.assign(`${event.target.action}?${new URLSearchParams(runs)}`);
  });
  for (const menu of all(".menu")) {
    addEventListener("click", (event) => event.target.closest(".menu summary") || (menu.open = false));
    addEventListener("keydown", (event) => event.key === "Escape" && (menu.open = false));
  }
  dress();

  addEventListener("DOMContentLoaded", async () => {
    backInPlace();
    const watcher = document.querySelector("[data-watch]")?.dataset;
    if (!watcher) return;
    // A failure is shown when it is met again.
    if ("atOnce" in watcher) await update(watcher).catch(() => {});
    rig.repeat(Number(watcher.every), () => update(watcher));
  });
})();
