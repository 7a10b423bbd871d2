// Draws each .plot from the Chart of the same id in a <script type="application/json" data-charts>,
// and again when the theme or its width changes. It needs plotly.js and charts.js before it.
"use strict";

const drawPlots = (() => {
  const drawn = new WeakMap();
  const charts = new Map();

  /** One at a time, so that the page answers to the reader meanwhile. */
  async function draw() {
    for (const plot of document.querySelectorAll(".plot")) {
      const chart = charts.get(plot.id);
      const look = `${plot.clientWidth} ${getComputedStyle(plot).color} ${JSON.stringify(chart)}`;
      if (!chart || !plot.clientWidth || drawn.get(plot) === look) continue;
      drawn.set(plot, look);
      await drawChart(plot, structuredClone(chart));
      await new Promise((done) => setTimeout(done));
    }
  }

  /** Takes the charts that `source` holds, which may be a newer copy of the page. */
  function drawPlots(source = document) {
    for (const holder of source.querySelectorAll("script[data-charts]")) {
      for (const chart of JSON.parse(holder.textContent)) charts.set(chart.id, chart);
    }
    return draw();
  }

  addEventListener("resize", draw);
  addEventListener("themechange", draw);
  addEventListener("toggle", draw, true);
  drawPlots();
  return drawPlots;
})();
