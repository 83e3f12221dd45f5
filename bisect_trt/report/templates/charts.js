// The charts, drawn by BokehJS. TENSORS, formatNumber and addElement come from table.js.
"use strict";

const field = (name) => ({ field: name });
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const textStyle = (prefix) => ({
  [`${prefix}text_color`]: colour("faint"), [`${prefix}text_font`]: "system-ui",
  [`${prefix}text_font_size`]: "12px", [`${prefix}text_font_style`]: "normal",
});

function source(rows, columns) {
  const data = Object.entries(columns).map(([name, read]) => [name, rows.map(read)]);
  return new Bokeh.ColumnDataSource({ data: Object.fromEntries(data) });
}

function figure(options) {
  const plot = Bokeh.Plotting.figure({
    sizing_mode: "stretch_both", tools: [], toolbar_location: null,
    background_fill_color: null, border_fill_color: null, outline_line_color: colour("rule"), ...options,
  });
  for (const axis of [...plot.xaxes, ...plot.yaxes]) {
    axis.setv({
      ...textStyle("axis_label_"), ...textStyle("major_label_"),
      axis_line_color: null, major_tick_line_color: colour("rule"), minor_tick_line_color: null,
    });
  }
  for (const axis of plot.xaxes) axis.ticker.min_interval = 1;
  plot.xgrid.grid_line_color = null;
  plot.ygrid.grid_line_color = colour("rule");
  return plot;
}

// A log-scale chart with one position for each tensor.
function alongGraph(label, low, high) {
  const margin = Math.max(0.5, TENSORS.length / 100);
  const hover = new Bokeh.HoverTool({ renderers: [], limit: 1, tooltips: describe });
  const plot = figure({
    x_range: [1 - margin, TENSORS.length + margin], y_range: [low, high], y_axis_type: "log",
    x_axis_label: "Tensors in the order of the graph (drag to zoom)", y_axis_label: label,
    tools: [new Bokeh.BoxZoomTool({ dimensions: "width" }), new Bokeh.ResetTool(), hover],
    toolbar_location: "right", min_border_left: 96,
  });
  plot.toolbar.setv({ logo: null, autohide: true });
  plot.add_layout(new Bokeh.Legend({
    items: [], orientation: "horizontal", location: "left", spacing: 16, padding: 0, margin: 4,
    background_fill_color: null, border_line_color: null, ...textStyle("label_"),
  }), "above");
  return plot;
}

// Draws one kind of mark for some tensors, with an entry in the legend and the tensor's figures on hover.
function mark(plot, label, glyph, rows, columns, style) {
  if (!rows.length) return;
  const fields = Object.fromEntries(Object.keys(columns).map((name) => [name, field(name)]));
  const data = source(rows, { position: (row) => row.position, ...columns });
  const renderer = plot[glyph]({ source: data, ...fields, ...style });
  plot.toolbar.tools.find((tool) => tool instanceof Bokeh.HoverTool).renderers.push(renderer);
  addToLegend(plot, label, renderer);
}

function addToLegend(plot, label, renderer) {
  plot.above[0].items.push(new Bokeh.LegendItem({ label: { value: label }, renderers: [renderer] }));
}

function describe(data, { index }) {
  const row = TENSORS[data.data.position[index] - 1];
  const box = document.createElement("div");
  box.style.color = "#1c2128";
  addElement(box, "b", `${row.node} (${row.op})`);
  addElement(box, "div", `${row.name}: ${row.dtype}${row.shape}, ${formatNumber(row.min)} to ${formatNumber(row.max)}`);
  for (const key of ["engine", "emulator"]) {
    if (row[key] !== null) addElement(box, "div", `${key} error: ${formatNumber(row[key])}`);
  }
  return box;
}

function markFaults(plot, y) {
  const at = { x: (row) => row.position, y };
  const withRole = (role) => TENSORS.filter((row) => row.role === role);
  const ring = { line_color: colour("fault"), fill_color: null };
  for (const { position } of withRole("blamed")) {
    plot.add_layout(new Bokeh.Span({ location: position, dimension: "height", line_color: colour("fault"), line_alpha: 0.5 }));
  }
  mark(plot, "Blamed node", "scatter", withRole("blamed"), at, { ...ring, size: 16, line_width: 3 });
  mark(plot, "Same fault again", "scatter", withRole("repeat"), at, { ...ring, size: 11, line_width: 1.5 });
  mark(plot, "Error grows large", "scatter", withRole("symptom"), at, { ...ring, marker: "square", size: 13, line_width: 2 });
}

function extent(values, low, high) {
  return values.reduce(([least, most], value) => [Math.min(least, value), Math.max(most, value)], [low, high]);
}

function errorChart() {
  const errors = TENSORS.flatMap((row) => [row.engine, row.emulator]).filter((error) => error > 0 && error < Infinity);
  const [least, most] = extent(errors, 1e-4, 1);
  // A log scale has no place for 0 or inf, so each gets a labelled row of its own.
  const [bottom, top] = [Math.max(Math.floor(Math.log10(least)), -9), Math.min(Math.ceil(Math.log10(most)), 6)];
  const [exact, broken] = [10 ** (bottom - 1), 10 ** (top + 1)];
  const height = (error) =>
    error === 0 ? exact : Number.isFinite(error) ? Math.min(Math.max(error, 10 ** bottom), 10 ** top) : broken;
  const plot = alongGraph("Relative error", exact / 3, broken * 3);
  const ticks = Array.from({ length: top - bottom + 3 }, (_, step) => 10 ** (bottom - 1 + step));
  const labels = new Map(ticks.map((tick) => [tick, formatNumber(tick).replace(".0e", "e")]));
  labels.set(exact, "exact").set(broken, "inf or NaN");
  plot.yaxes[0].setv({ ticker: new Bokeh.FixedTicker({ ticks }), major_label_overrides: labels });
  plot.ygrid.ticker = plot.yaxes[0].ticker;

  const size = TENSORS.length > 2000 ? 2 : TENSORS.length > 100 ? 4 : 7;
  const series = [["emulator", "Emulator (rounding alone)", size + 2], ["engine", "Engine", size]];
  for (const [key, label, diameter] of series) {
    const at = { x: (row) => row.position, y: (row) => height(row[key]) };
    const style = { size: diameter, fill_color: colour(key), line_color: null };
    mark(plot, label, "scatter", TENSORS.filter((row) => row[key] !== null), at, style);
  }
  markFaults(plot, (row) => height(row.engine ?? row.emulator));
  return plot;
}

function rangeChart() {
  const { largest, smallest } = DATA.limits;
  const rows = TENSORS.filter((row) => row.max > 0 && row.dtype.includes("float"));
  // A mask of -3e38 would flatten everything else, so bars are cut a little past the limits.
  const [least, most] = extent(rows.flatMap((row) => [row.min, row.max]), smallest, largest);
  const [low, high] = [Math.max(least, smallest / 1e4), Math.min(most, largest * 1e6)];
  const room = (high / low) ** 0.07;
  const clip = (value) => Math.min(Math.max(value, low), high);
  const plot = alongGraph("Magnitude", low / room, high * room);
  const x = (row) => row.position;
  // The stretch keeps a tensor of one value visible.
  const bar = { x0: x, x1: x, y0: (row) => clip(row.min) / room ** 0.08, y1: (row) => clip(row.max) * room ** 0.08 };
  const line_width = Math.min(8, Math.max(1, 600 / TENSORS.length));
  const fits = (row) => row.max <= largest && row.max >= smallest;
  const groups = [
    [`Fits in ${DATA.precision}`, "range", (row) => row.bound && fits(row)],
    ["Held in a wider type", "faint", (row) => !row.bound],
    [`Does not fit in ${DATA.precision}`, "fault", (row) => row.bound && !fits(row)],
  ];
  for (const [label, name, belongs] of groups) {
    mark(plot, label, "segment", rows.filter(belongs), bar, { line_color: colour(name), line_width });
  }
  const { start, end } = plot.x_range;
  const limits = plot.segment({ x0: start, x1: end, y0: [smallest, largest], y1: [smallest, largest], line_color: colour("ink"), line_dash: "dashed" });
  addToLegend(plot, `Limits of ${DATA.precision}: ${formatNumber(smallest)} and ${formatNumber(largest)}`, limits);
  markFaults(plot, (row) => clip(row.max));
  return plot;
}

function mapChart({ finding }) {
  const { shape, cells } = DATA.maps[finding];
  const columns = shape.at(-1) ?? 1;
  const rows = shape.slice(0, -1).reduce((product, size) => product * size, 1);
  const [width, height] = [columns / cells[0].length, rows / cells.length];
  const plot = figure({
    x_range: [-0.5, columns - 0.5], y_range: [rows - 0.5, -0.5], background_fill_color: colour("panel"),
    x_axis_label: "Index on the last axis", y_axis_label: shape.length > 2 ? "Other axes, flattened" : "Row",
  });
  plot.yaxes[0].ticker.min_interval = 1;
  plot.ygrid.grid_line_color = null;
  const wrong = cells.flatMap((line, row) => line.map((share, column) => ({ row, column, share }))).filter((cell) => cell.share);
  const data = source(wrong, {
    x: (cell) => (cell.column + 0.5) * width - 0.5, y: (cell) => (cell.row + 0.5) * height - 0.5,
    // One wrong element among thousands must still show.
    alpha: (cell) => 0.35 + 0.65 * cell.share,
  });
  plot.rect({ source: data, x: field("x"), y: field("y"), width, height, fill_alpha: field("alpha"), fill_color: colour("fault"), line_color: null });
  return plot;
}

const CHARTS = { error: errorChart, range: rangeChart, map: mapChart };
const views = new Map();

// Charts in closed findings wait until they are opened.
async function drawCharts() {
  for (const target of document.querySelectorAll(".chart")) {
    if (views.has(target) || target.closest("details:not([open])")) continue;
    views.set(target, Bokeh.Plotting.show(CHARTS[target.dataset.chart](target.dataset), target));
  }
  await Promise.all(views.values());
  document.body.dataset.drawn = views.size;
}

Bokeh.set_log_level("warn");
document.addEventListener("toggle", drawCharts, true);
// A canvas does not follow the style sheet.
matchMedia("(prefers-color-scheme: dark)").onchange = async () => {
  const stale = [...views.values()];
  views.clear();
  for (const view of await Promise.all(stale)) view.remove();
  drawCharts();
};
drawCharts();
