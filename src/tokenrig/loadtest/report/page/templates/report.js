// Shows one level at a time, and draws a chart only once it is shown: twenty levels have 160.
"use strict";

(() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const charts = JSON.parse(document.getElementById("charts").textContent);
  const levels = all(".level");
  const tabs = all(".tabs button");

  function drawWhatShows() {
    for (const plot of all(".plot")) {
      const width = String(plot.clientWidth);
      if (plot.clientWidth && plot.dataset.drawnAt !== width) {
        plot.dataset.drawnAt = width;
        drawChart(plot, charts.find((chart) => chart.id === plot.id));
      }
    }
  }

  function show(id) {
    for (const level of levels) level.hidden = level.id !== id;
    for (const tab of tabs) tab.setAttribute("aria-pressed", tab.value === id);
    drawWhatShows();
  }

  for (const tab of tabs) tab.addEventListener("click", () => show(tab.value));
  for (const link of all("a[data-level]")) {
    link.addEventListener("click", () => show(link.dataset.level));
  }
  addEventListener("resize", drawWhatShows);
  show(document.querySelector(".level[data-first]")?.id);
})();
