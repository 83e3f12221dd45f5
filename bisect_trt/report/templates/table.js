// The table of all tensors.
"use strict";

function showTensors(table) {
  // Thousands of rows at once would take seconds to lay out.
  const PAGE_SIZE = 200;
  const columns = [
    ["position", "#", "number"], ["name", "Tensor and node", "name"], ["op", "Operator", "short"],
    ["dtype", "Type", "short"], ["shape", "Shape", "short"], ["min", "Smallest", "number"],
    ["max", "Largest", "number"],
    ...ERRORS.map(([key, build]) => [key, "Error", "number", build]), ["replay", "Replay", "number"],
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
    table.parentElement.scrollTop = 0;
  }

  for (const [key, title, style, build] of columns) {
    const heading = addElement(table.tHead.rows[0], "th", "", style);
    addElement(heading, "button", title);
    if (build) addElement(heading, "small", build);
    heading.onclick = () => {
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
