// Axes, and a chart with one position for each tensor that zooms and shows a tensor's figures on hover.
"use strict";

const MARGIN = { left: 88, right: 14, top: 8, bottom: 40 };
const scale = ([from, to], start, end) => (value) => start + ((value - from) / (to - from)) * (end - start);

// Round whole numbers between two ends, no more than about `most` of them.
function wholeTicks(from, to, most) {
  const rough = Math.max(1, (to - from) / most);
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
  const ticks = [];
  for (let tick = Math.ceil(from / step) * step; tick <= to; tick += step) ticks.push(tick);
  return ticks;
}

// Empties the picture and draws its axes. An axis has a title and a range, and `y` has [value, label] ticks.
function drawAxes(svg, x, y) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const [toX, toY] = [scale(x.range, left, right), scale(y.range, bottom, top)];
  svg.replaceChildren();
  addShape(svg, "rect", { class: "frame", x: left, y: top, width: right - left, height: bottom - top });
  for (const [value, label] of y.ticks) {
    addShape(svg, "path", { class: "grid", d: `M${left - 4},${toY(value)}H${right}` });
    addShape(svg, "text", { class: "y-tick", x: left - 7, y: toY(value) }, label);
  }
  for (const value of wholeTicks(...x.range, (right - left) / 60)) {
    addShape(svg, "path", { class: "grid", d: `M${toX(value)},${bottom}v4` });
    addShape(svg, "text", { class: "x-tick", x: toX(value), y: bottom + 13 }, value);
  }
  addShape(svg, "text", { x: width < 420 ? width / 2 : (left + right) / 2, y: height - 8 }, x.title);
  addShape(svg, "text", { transform: `translate(7,${(top + bottom) / 2}) rotate(-90)` }, y.title);
  return { toX, toY, fromX: scale([left, right], ...x.range), left, right, top, bottom };
}

// Shapes around a point, as path data. A line of no length with round ends is a dot.
const DOT = "h0";
const ring = (radius) => `m${-radius},0a${radius},${radius} 0 1 0 ${2 * radius},0a${radius},${radius} 0 1 0 ${-2 * radius},0`;
const SQUARE = "m-6,-6h12v12h-12z";
const DIAMOND = "m0,-7l7,7l-7,7l-7,-7z";

// Marks that fall on one pixel are drawn once, which keeps 20,000 tensors quick.
function pathOf(marks, shape) {
  if (shape) return [...new Set(marks.map(({ x, top }) => `M${x},${top}${shape}`))].join("");
  const bars = new Map();
  for (const { x, top, bottom } of marks) {
    const [highest, lowest] = bars.get(x) ?? [top, bottom];
    bars.set(x, [Math.min(highest, top), Math.max(lowest, bottom)]);
  }
  return [...bars].map(([x, [top, bottom]]) => `M${x},${top - 1}V${bottom + 1}`).join("");
}

function addLegend(target, entries) {
  const legend = addElement(target, "ul", "", "legend");
  for (const { label, style, shape = "m0,-7v14" } of entries) {
    const item = addElement(legend, "li");
    addShape(addShape(item, "svg", { viewBox: "-10 -10 20 20" }), "path", { class: style, d: `M0,0${shape}` });
    item.append(label);
  }
}

const hover = Object.assign(addElement(document.body, "div"), { id: "hover", role: "tooltip", hidden: true });
addEventListener("pointerdown", () => (hover.hidden = true), { capture: true });

function showHover(row, { clientX, clientY }) {
  hover.replaceChildren();
  addElement(hover, "b", `${row.node} (${row.op})`);
  addElement(hover, "div", row.name);
  addElement(hover, "div", `${row.dtype}${row.shape}, ${formatNumber(row.min)} to ${formatNumber(row.max)}`);
  for (const [key, build] of ERRORS) {
    if (row[key] !== null) addElement(hover, "div", `${build}: error ${formatNumber(row[key])}`);
  }
  hover.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = (pointer, size, room) => Math.max(4, pointer + 16 + size < room ? pointer + 12 : pointer - 12 - size);
  hover.style.translate =
    `${scrollX + beside(clientX, hover.offsetWidth, clientWidth)}px ${scrollY + beside(clientY, hover.offsetHeight, clientHeight)}px`;
}

// A series is a `shape` at `top(row)` for each of its rows, or without a shape a bar down to `bottom(row)`.
// `limits` are dashed lines across the chart.
function plotAlongGraph(target, y, allSeries, limits = null) {
  const series = allSeries.filter(({ rows }) => rows.length);
  addLegend(target, limits ? [...series, { label: limits.label, style: "limit", shape: "m-9,0h18" }] : series);
  const reset = addElement(target, "button", "Reset zoom");
  const svg = addShape(target, "svg", { role: "img", "aria-label": `${y.title} of each tensor` });
  let view, marks, pointed, selection;
  let [first, last] = [1, TENSORS.length];
  let dragStart = null;

  function draw() {
    const count = last - first + 1;
    const room = Math.max(0.5, count / 60);
    const x = { title: "Tensors in the order of the graph (drag to zoom)", range: [first - room, last + room] };
    view = drawAxes(svg, x, y);
    const { toX, toY, left, right, top, bottom } = view;
    svg.style.setProperty("--spacing", `${(right - left) / count}px`);
    for (const value of limits?.values ?? []) addShape(svg, "path", { class: "limit", d: `M${left},${toY(value)}H${right}` });
    marks = series.flatMap((one) => {
      const placed = one.rows.filter(({ position }) => position >= first && position <= last).map((row) => ({
        row, x: Math.round(toX(row.position)), top: Math.round(toY(one.top(row))), bottom: Math.round(toY((one.bottom ?? one.top)(row))),
        // A ring is easy to point at, even in a crowd of dots.
        reach: one.shape && one.shape !== DOT ? 8 : 0,
      }));
      if (one.style === "blamed") addShape(svg, "path", { class: "guide", d: placed.map(({ x }) => `M${x},${top}V${bottom}`).join("") });
      addShape(svg, "path", { class: one.style, d: pathOf(placed, one.shape) });
      return placed;
    });
    pointed = addShape(svg, "path", { class: "pointed" });
    selection = addShape(svg, "rect", { class: "selection", y: top, height: bottom - top });
    reset.hidden = count === TENSORS.length;
  }

  function zoom(from, to) {
    [first, last] = [from, to];
    draw();
  }

  function pointer({ clientX, clientY }) {
    const box = svg.getBoundingClientRect();
    return { x: clamp(clientX - box.left, view.left, view.right), y: clientY - box.top };
  }

  function pointAt(event) {
    if (!marks.length) return;
    const { x, y } = pointer(event);
    const distance = (mark) => Math.hypot(mark.x - x, clamp(y, mark.top, mark.bottom) - y) - mark.reach;
    const nearest = marks.reduce((best, mark) => (distance(mark) < distance(best) ? mark : best));
    pointed.setAttribute("d", `M${nearest.x},${clamp(y, nearest.top, nearest.bottom)}${ring(5)}`);
    showHover(nearest.row, event);
  }

  function stopPointing() {
    hover.hidden = true;
    pointed.removeAttribute("d");
  }

  function stopDragging() {
    dragStart = null;
    selection.removeAttribute("width");
  }

  svg.onpointerdown = (event) => {
    if (event.button) return;
    dragStart = pointer(event).x;
    svg.setPointerCapture(event.pointerId);
    pointAt(event);
  };
  svg.onpointermove = (event) => {
    if (dragStart === null) return pointAt(event);
    const { x } = pointer(event);
    selection.setAttribute("x", Math.min(x, dragStart));
    selection.setAttribute("width", Math.abs(x - dragStart));
  };
  svg.onpointerup = (event) => {
    if (dragStart === null) return;
    const [start, end] = [dragStart, pointer(event).x].sort((a, b) => a - b);
    const [from, to] = [Math.max(first, Math.ceil(view.fromX(start))), Math.min(last, Math.floor(view.fromX(end)))];
    stopDragging();
    if (end - start < 6 || from > to) return;
    stopPointing();
    zoom(from, to);
  };
  svg.onpointercancel = () => {
    stopDragging();
    stopPointing();
  };
  // A finger leaves as soon as it lifts, before the figures can be read.
  svg.onpointerleave = (event) => event.pointerType === "touch" || stopPointing();
  reset.onclick = () => zoom(1, TENSORS.length);
  draw();
  drawToWidth(target, draw);
}
