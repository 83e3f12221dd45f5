// The three charts. On the two log scales, a height is a power of ten.
"use strict";

const powerLabel = (power) => (Math.abs(power) <= 3 ? String(+`1e${power}`) : `1e${power}`);
const powerTicks = (low, high) => wholeTicks(low, high, 10).map((power) => [power, powerLabel(power)]);

function extent(values, low, high) {
  return values.reduce(([least, most], value) => [Math.min(least, value), Math.max(most, value)], [low, high]);
}

function faultMarks(top) {
  return [
    { label: "Blamed node", style: "blamed", shape: ring(8) },
    { label: "Same fault again", style: "repeat", shape: ring(6.5) },
    { label: "Error grows large", style: "symptom", shape: SQUARE },
  ].map((marks) => ({ ...marks, top, rows: TENSORS.filter((row) => row.role === marks.style) }));
}

function errorChart(target) {
  const powers = ERRORS.flatMap(([key]) => TENSORS.map((row) => Math.log10(row[key]))).filter(Number.isFinite);
  const [least, most] = extent(powers, -4, 0);
  const [low, high] = [Math.max(Math.floor(least), -9), Math.min(Math.ceil(most), 6)];
  // A log scale has no place for 0 or inf, so each gets a labelled row of its own.
  const gap = Math.max(1, (high - low) / 8);
  const [exact, broken] = [low - gap, high + gap];
  const height = (error) => (error === 0 ? exact : Number.isFinite(error) ? clamp(Math.log10(error), low, high) : broken);
  const ticks = [[exact, "exact"], ...powerTicks(low, high), [broken, "inf or NaN"]];
  const series = ERRORS.map(([key, label]) => ({
    label, style: key, shape: key === "unmarked" ? DIAMOND : DOT,
    rows: TENSORS.filter((row) => row[key] !== null), top: (row) => height(row[key]),
  }));
  const faults = faultMarks((row) => height(row.engine ?? row.emulator));
  plotAlongGraph(target, { title: "Relative error", range: [exact - gap / 2, broken + gap / 2], ticks }, [...series, ...faults]);
}

function rangeChart(target) {
  const { largest, smallest } = DATA.limits;
  const rows = TENSORS.filter((row) => row.max > 0 && row.dtype.includes("float"));
  // A mask of -3e38, or the limits of bf16, would flatten every bar, so the scale stays near the typical tensor.
  const typical = rows.map((row) => Math.log10(row.max)).sort((a, b) => a - b)[rows.length >> 1] ?? 0;
  const [floor, ceiling] = [typical - 13, typical + 10];
  const limits = [smallest, largest].map(Math.log10).filter((power) => power >= floor && power <= ceiling);
  const [least, most] = extent([...limits, ...rows.flatMap((row) => [row.min, row.max].map(Math.log10))], typical - 1, typical + 1);
  const [low, high] = [Math.max(least, floor), Math.min(most, ceiling)];
  const height = (magnitude) => clamp(Math.log10(magnitude), low, high);
  const bar = { top: (row) => height(row.max), bottom: (row) => height(row.min) };
  const fits = (row) => row.max <= largest && row.max >= smallest;
  const series = [
    { label: `Fits in ${DATA.precision}`, style: "fits", rows: rows.filter((row) => row.bound && fits(row)), ...bar },
    { label: "Held in a wider type", style: "wider", rows: rows.filter((row) => !row.bound), ...bar },
    { label: `Does not fit in ${DATA.precision}`, style: "unfit", rows: rows.filter((row) => row.bound && !fits(row)), ...bar },
    { label: "Runs above the scale", style: "cut", shape: "m-4,2l4,-5l4,5", rows: rows.filter((row) => Math.log10(row.max) > high), top: () => high },
    { label: "Runs below the scale", style: "cut", shape: "m-4,-2l4,5l4,-5", rows: rows.filter((row) => Math.log10(row.min) < low), top: () => low },
    ...faultMarks(bar.top),
  ];
  const room = (high - low) * 0.06;
  const unseen = [" (both off the scale)", " (one is off the scale)", ""][limits.length];
  const label = `Limits of ${DATA.precision}: ${formatNumber(smallest)} and ${formatNumber(largest)}${unseen}`;
  const y = { title: "Magnitude", range: [low - room, high + room], ticks: powerTicks(low - room, high + room) };
  plotAlongGraph(target, y, series, { label, values: limits });
}

function mapChart(target) {
  const { shape, cells } = DATA.maps[target.dataset.finding];
  const columns = shape.at(-1) ?? 1;
  const rows = shape.slice(0, -1).reduce((product, size) => product * size, 1);
  const svg = addShape(target, "svg", { role: "img", "aria-label": "Map of the wrong elements" });
  const x = { title: "Index on the last axis", range: [-0.5, columns - 0.5] };
  const ticks = wholeTicks(0, rows - 1, 8).map((row) => [row, row]);
  const y = { title: shape.length > 2 ? "Other axes, flattened" : "Row", range: [rows - 0.5, -0.5], ticks };
  drawToWidth(target, () => {
    const { left, right, top, bottom } = drawAxes(svg, x, y);
    const [width, height] = [(right - left) / cells[0].length, (bottom - top) / cells.length];
    cells.forEach((line, row) => line.forEach((share, column) => {
      // One wrong element among thousands must still show.
      const opacity = 0.35 + 0.65 * share;
      if (share) addShape(svg, "rect", { class: "wrong", x: left + column * width, y: top + row * height, width, height, opacity });
    }));
  });
}

const CHARTS = { error: errorChart, range: rangeChart, map: mapChart };
for (const target of document.querySelectorAll(".chart")) CHARTS[target.dataset.chart](target);
