// Draws each reproducer. This shares a module with dagre, whose `layout` places the boxes and arrows.
const LINE_HEIGHT = 15;
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "bold 12px ui-monospace, monospace" });

function addShape(parent, tag, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const name in attributes) shape.setAttribute(name, attributes[name]);
  shape.textContent = text;
  return shape;
}

function smoothPath([start, ...points]) {
  const curves = points.slice(0, -1).map(({ x, y }, index) => {
    const next = points[index + 1];
    const isLast = index === points.length - 2;
    return `Q${x},${y} ${isLast ? next.x : (x + next.x) / 2},${isLast ? next.y : (y + next.y) / 2}`;
  });
  return `M${start.x},${start.y}${curves.join("")}`;
}

for (const svg of document.querySelectorAll(".graph")) {
  const graph = DATA.graphs[svg.dataset.finding];
  const boxes = graph.boxes.map((box, index) => ({
    ...box, v: `${index}`, height: box.lines.length * LINE_HEIGHT + 10,
    width: Math.max(...box.lines.map((line) => ruler.measureText(line).width)) + 20,
  }));
  const edges = graph.edges.map(([from, to]) => ({ v: `${from}`, w: `${to}` }));
  const size = {};
  layout(boxes, edges, { ranksep: 26, nodesep: 18 }, size);
  svg.setAttribute("width", size.width + 8);
  svg.setAttribute("viewBox", `-4 -4 ${size.width + 8} ${size.height + 8}`);
  for (const { points } of edges) addShape(svg.querySelector(".arrows"), "path", { d: smoothPath(points) });
  for (const { kind, name, lines, x, y, width, height } of boxes) {
    const group = addShape(svg, "g", { class: kind, transform: `translate(${x},${y - height / 2})` });
    addShape(group, "title", {}, name);
    addShape(group, "rect", { x: -width / 2, width, height, rx: 6 });
    lines.forEach((line, index) => addShape(group, "text", { y: (index + 1) * LINE_HEIGHT + 1.5 }, line));
  }
}
