// The table of all tensors. Names only ever reach the page as textContent.
"use strict";

const TENSORS = DATA.tensors.name.map((_, index) => {
  const row = { position: index + 1 };
  for (const key in DATA.tensors) row[key] = DATA.tensors[key][index];
  return row;
});

function formatNumber(value) {
  if (value === null) return "";
  if (!Number.isFinite(value)) return "inf or NaN";
  if (value === 0 || (value >= 1000 && value < 1e5)) return value.toFixed(0);
  return value >= 1e-3 && value < 1000 ? String(+value.toPrecision(3)) : value.toExponential(1).replace("+", "");
}

function addElement(parent, tag, textContent = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent, className }));
}

function showTensors(table) {
  // Thousands of rows at once would take seconds to lay out.
  const PAGE_SIZE = 200;
  const columns = [
    ["position", "#", "number"], ["name", "Tensor and node", ""], ["op", "Operator", "short"],
    ["dtype", "Type", "short"], ["shape", "Shape", "short"], ["min", "Smallest", "number"],
    ["max", "Largest", "number"], ["emulator", "Emulator error", "number"],
    ["engine", "Engine error", "number"], ["replay", "Replay", "number"],
  ].filter(([key]) => TENSORS.some((row) => row[key] !== null));
  const [search, shown, more] = ["search", "shown", "more"].map((id) => document.getElementById(id));
  const body = table.tBodies[0];
  let order = { key: "position", sign: 1 };
  let matches = [];

  function compare(first, second) {
    const [a, b] = [first[order.key], second[order.key]].map((value) => (Number.isNaN(value) ? Infinity : value));
    if (a === null || b === null) return (a === null) - (b === null);
    return order.sign * ((a > b) - (a < b));
  }

  function addPage() {
    for (const row of matches.slice(body.rows.length, body.rows.length + PAGE_SIZE)) {
      const line = addElement(body, "tr", "", row.role);
      for (const [key, , style] of columns) {
        const isMeasure = style === "number" && key !== "position";
        const cell = addElement(line, "td", isMeasure ? formatNumber(row[key]) : row[key], style);
        if (key === "name") addElement(cell, "small", row.node + (row.role && ` (${row.role})`));
      }
    }
    shown.textContent = `Showing ${body.rows.length} of ${matches.length}`;
    more.hidden = body.rows.length === matches.length;
  }

  function refill() {
    const words = search.value.toLowerCase().split(/\s+/);
    matches = TENSORS.filter((row) => {
      const text = `${row.name} ${row.node} ${row.op} ${row.dtype} ${row.role}`.toLowerCase();
      return words.every((word) => text.includes(word));
    }).sort(compare);
    body.replaceChildren();
    addPage();
  }

  for (const [key, title, style] of columns) {
    const heading = addElement(table.tHead.rows[0], "th", "", style);
    addElement(heading, "button", title).onclick = () => {
      const worstFirst = style === "number" && key !== "position";
      order = { key, sign: order.key === key ? -order.sign : worstFirst ? -1 : 1 };
      for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
      refill();
    };
  }
  search.oninput = refill;
  more.onclick = addPage;
  refill();
}

if (TENSORS.length) showTensors(document.getElementById("tensors"));
