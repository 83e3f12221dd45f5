// What the other scripts share, and the Copy buttons. Names only ever reach the page as textContent.
"use strict";

const TENSORS = DATA.tensors.name.map((_, index) => {
  const row = { position: index + 1 };
  for (const key in DATA.tensors) row[key] = DATA.tensors[key][index];
  return row;
});
// Each column of errors that has a figure, and the build that it is from.
const ERRORS = Object.entries(DATA.builds).filter(([key]) => TENSORS.some((row) => row[key] !== null));

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function formatNumber(value) {
  if (value === null) return "";
  if (!Number.isFinite(value)) return "inf or NaN";
  if (value === 0 || (value >= 1000 && value < 1e5)) return value.toFixed(0);
  return value >= 1e-3 && value < 1000 ? String(+value.toPrecision(3)) : value.toExponential(1).replace("+", "");
}

function addElement(parent, tag, textContent = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent, className }));
}

function addShape(parent, tag, attributes = {}, text = "") {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const name in attributes) shape.setAttribute(name, attributes[name]);
  shape.textContent = text;
  return shape;
}

// Calls `draw` when the element first shows, as a finding is opened, and whenever its width changes.
function drawToWidth(element, draw) {
  let drawnWidth = 0;
  new ResizeObserver(() => {
    if (!element.clientWidth || element.clientWidth === drawnWidth) return;
    drawnWidth = element.clientWidth;
    // An observer may not resize what it observes.
    requestAnimationFrame(draw);
  }).observe(element);
}

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // A page that is served over plain HTTP, or in a frame, is refused the clipboard.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

for (const command of document.querySelectorAll(".bt-facts dd > code")) {
  const button = addElement(command.parentElement, "button", "Copy", "copy");
  button.onclick = async () => {
    button.textContent = (await copy(command)) ? "Copied" : "Press Ctrl-C";
    setTimeout(() => (button.textContent = "Copy"), 3000);
  };
}
