// Runs before the page is drawn, so that it never flashes in the other theme.
"use strict";

(() => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const announce = () => dispatchEvent(new Event("themechange"));
  if (localStorage.theme) root.dataset.theme = localStorage.theme;
  system.addEventListener("change", announce);
  addEventListener("click", (event) => {
    if (!event.target.closest("#theme")) return;
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : system.matches;
    localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
    announce();
  });
})();
