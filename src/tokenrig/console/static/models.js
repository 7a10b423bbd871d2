// Keeps the list of models as the server would render it now.
"use strict";

(() => {
  const list = document.getElementById("models");

  /** Changes only what differs, so that the focus and a selection stay where they are. */
  function patch(shown, fresh) {
    if (shown.nodeName !== fresh.nodeName) return shown.replaceWith(fresh);
    if (shown.isEqualNode(fresh)) return;
    if (!(shown instanceof Element)) return void (shown.nodeValue = fresh.nodeValue);
    for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
    for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
    // A card that gains or loses its link must not shift its button onto another node.
    const [old, now] = [shown, fresh].map((parent) =>
      parent.matches(".actions") ? [...parent.children].reverse() : [...parent.childNodes]);
    const add = shown.matches(".actions") ? "prepend" : "append";
    now.forEach((node, place) => (old[place] ? patch(old[place], node) : shown[add](node)));
    for (const node of old.slice(now.length)) node.remove();
  }

  let asked = 0;

  async function refresh() {
    const turn = ++asked;
    const text = await (await rig.send("GET", location.pathname)).text();
    if (turn !== asked) return;
    const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("models");
    // The sign-in has expired.
    if (!fresh) return location.reload();
    const shown = new Map([...list.children].map((card) => [card.dataset.model, card]));
    const cards = [...fresh.children];
    for (const [name, card] of shown) if (!cards.some((each) => each.dataset.model === name)) card.remove();
    cards.forEach((card, place) => {
      if (shown.has(card.dataset.model)) patch(shown.get(card.dataset.model), card);
      else list.insertBefore(card, list.children[place] ?? null);
    });
  }

  list.addEventListener("click", async ({ target }) => {
    const { verb } = target.dataset;
    if (!verb || target.ariaBusy) return;
    const { model } = target.closest(".model").dataset;
    target.ariaBusy = "true";
    rig.clearProblem();
    await rig.api("POST", `/api/models/${verb}`, { model }).catch(rig.showProblem);
    await refresh().catch(rig.showProblem);
  });

  document.getElementById("pull")?.addEventListener("answered", ({ target, detail }) => {
    target.reset();
    document.getElementById("pulled").textContent = detail.warning ?? "";
    refresh().catch(rig.showProblem);
  });

  for (const place of document.querySelectorAll("[data-origin]")) place.textContent = location.origin;
  rig.repeat(1, refresh);
})();
