// Draws a Chart of chart.py with plotly.
"use strict";

const drawChart = (() => {
  const LIGHT = {
    main: "#2563c9", tail: "#d9730d", third: "#2f9e8f", bad: "#cf2e2e", baseline: "#8b93a1",
    fourth: "#8a4fd3", fifth: "#c2418f", grid: "#e9ecf1", zero: "#c9cfd9", text: "#4b5565",
  };
  const DARK = {
    main: "#7aaaff", tail: "#f5a34b", third: "#4fd0bd", bad: "#ff8080", baseline: "#8b93a1",
    fourth: "#c09bff", fifth: "#f58cc8", grid: "#252d3a", zero: "#434e61", text: "#aab4c4",
  };
  let colours = LIGHT;
  // By the ink, which is right whether the page or the system chose the theme.
  const isDark = () => Number(getComputedStyle(document.body).color.match(/\d+/)[0]) > 127;
  const NUMBER = ",.4~r";

  // plotly reads tags and entities in any label, links among them.
  const plain = (text) =>
    text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

  const MARKS = {
    line: (series, color) => ({
      mode: "lines+markers+text",
      line: { color, width: 2, dash: series.dashed ? "dot" : "solid" },
      // A ring still shows where the tail lies on the median.
      marker: series.dashed ? { color, size: 11, symbol: "circle-open" } : { color, size: 7 },
      text: (series.labels ?? []).map(plain),
      // Lines rise to the right, so the left is free, except by the axis.
      textposition: series.x.map((x) => (x < Math.max(...series.x) / 6 ? "top center" : "top left")),
      textfont: { size: 11 },
      cliponaxis: false,
    }),
    curve: (series, color) => ({
      mode: series.x.length > 1 ? "lines" : "markers",
      line: { color, width: 2 },
      marker: { color },
    }),
    steps: (series, color) => ({
      mode: "lines",
      y: [...series.y, series.y.at(-1)],
      line: { color, width: 2, shape: "hv" },
      fill: ["main", "bad"].includes(series.colour ?? "main") ? "tozeroy" : "none",
      fillcolor: `${color}18`,
    }),
    points: (series, color) => ({
      mode: "markers",
      marker: { color, size: series.x.length > 200 ? 4 : 6, opacity: 0.6 },
      cliponaxis: false,
    }),
    bars: (series, color) => ({
      type: "bar",
      marker: { color, opacity: 0.7 },
      hovertemplate: "%{hovertext}",
    }),
    outline: (series, color) => ({
      mode: "lines",
      line: { color, width: 2, shape: "hvh" },
      hovertemplate: "%{hovertext}",
    }),
    stack: (series, color) => ({
      type: "bar",
      x: series.x.map(plain),
      width: Math.min(0.7, 0.2 * series.x.length),
      marker: { color },
      hovertemplate: `%{x}: %{y:${NUMBER}}`,
    }),
  };

  function trace(series, place) {
    const hint = series.hints ? "%{hovertext}<br>" : "";
    return {
      type: "scatter",
      name: plain(series.name),
      legendrank: place,
      x: series.x,
      y: series.y,
      hovertext: series.hints?.map(plain),
      hovertemplate: `${hint}%{xaxis.title.text}: %{x:${NUMBER}}<br>`
        + `%{yaxis.title.text}: %{y:${NUMBER}}`,
      ...MARKS[series.mark](series, colours[series.colour ?? "main"]),
    };
  }

  function axis(title, more) {
    return {
      title: { text: plain(title), standoff: 8, font: { size: 12 } },
      ticklabelstandoff: 4,
      gridcolor: colours.grid,
      zerolinecolor: colours.zero,
      automargin: true,
      exponentformat: "none",
      separatethousands: true,
      ...more,
    };
  }

  function layout(chart) {
    const { mark, name } = chart.series[0];
    const bars = ["bars", "outline", "stack"].includes(mark);
    return {
      margin: { l: 52, r: 14, t: 24, b: 40 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colours.text },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      xaxis: axis(chart.x_title, bars ? { showgrid: false } : { rangemode: "tozero" }),
      yaxis: axis(chart.y_title, { rangemode: "tozero" }),
      showlegend: chart.series.length > 1 || name !== "This run",
      legend: { orientation: "h", x: 0, y: 1.03, yanchor: "bottom", traceorder: "normal" },
      barmode: mark === "stack" ? "relative" : "overlay",
      bargap: 0.06,
      // On a touch screen, a drag must scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    };
  }

  const CONFIG = { displayModeBar: false, displaylogo: false, showSendToCloud: false };

  /** Drawing again in the same element keeps the reader's zoom. */
  return (element, chart) => {
    colours = isDark() ? DARK : LIGHT;
    const traces = chart.series.map(trace);
    // The last is drawn on top, and that should not be the baseline.
    if (chart.series[0].mark !== "stack") traces.reverse();
    const size = { width: element.clientWidth, height: element.clientHeight };
    return Plotly.react(element, traces, { ...layout(chart), ...size, uirevision: chart.id }, CONFIG);
  };
})();
