// Draws each reproducer in layers. An arrow bends only between layers, and crosses one in a lane of its own.
"use strict";

const [LINE_HEIGHT, LAYER_GAP, BOX_GAP] = [15, 28, 14];
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "bold 12px ui-monospace, monospace" });
const widthOf = (items) => items.reduce((sum, { width }) => sum + width + BOX_GAP, 0);
const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;

// Layer 0 is the lowest. A box lies just above its readers, or higher where that layer is full.
function stackInLayers(boxes, edges, room) {
  const layers = [];
  for (const box of boxes.toReversed()) {
    box.layer = Math.max(0, ...edges.filter(([from]) => from === box).map(([, to]) => to.layer + 1));
    while (layers[box.layer] && widthOf([...layers[box.layer], box]) > room) box.layer++;
    (layers[box.layer] ??= []).unshift(box);
  }
  return layers;
}

// The boxes and lanes that an arrow passes, from the top. Arrows from one box share their lanes.
function route([from, to], layers) {
  const stops = [from];
  for (let layer = from.layer - 1; layer > to.layer; layer--) {
    if (!from.lanes[layer]) layers[layer].push((from.lanes[layer] = { layer, width: 0, above: [], below: [] }));
    stops.push(from.lanes[layer]);
  }
  stops.push(to);
  stops.slice(1).forEach((stop, index) => {
    stop.above.push(stops[index]);
    stops[index].below.push(stop);
  });
  return stops;
}

// Moves each item of a layer towards its neighbours on one side, pushes overlapping ones apart evenly,
// and keeps them all within the room.
function align(layer, side, room) {
  for (const item of layer) if (item[side].length) item.x = mean(item[side].map(({ x }) => x));
  layer.sort((a, b) => a.x - b.x);
  const apart = (index) => (layer[index].width + layer[index + 1].width) / 2 + BOX_GAP;
  const [pushedRight, pushedLeft] = [layer.map(({ x }) => x), layer.map(({ x }) => x)];
  for (let i = 1; i < layer.length; i++) pushedRight[i] = Math.max(pushedRight[i], pushedRight[i - 1] + apart(i - 1));
  for (let i = layer.length - 2; i >= 0; i--) pushedLeft[i] = Math.min(pushedLeft[i], pushedLeft[i + 1] - apart(i));
  const slack = room - widthOf(layer);
  layer.forEach((item, index) => {
    const leftmost = widthOf(layer.slice(0, index)) + item.width / 2;
    item.x = clamp((pushedRight[index] + pushedLeft[index]) / 2, leftmost, leftmost + slack);
  });
}

// Gives each box and lane its centre `x`, and the `top` and `bottom` of its layer.
function place(layers, leastRoom) {
  const room = Math.max(leastRoom, ...layers.map(widthOf));
  for (const item of layers.flat()) item.x = room / 2;
  for (let sweep = 0; sweep < 4; sweep++) {
    for (const layer of layers.toReversed()) align(layer, "above", room);
    for (const layer of layers) align(layer, "below", room);
  }
  let top = 0;
  for (const layer of layers.toReversed()) {
    const bottom = top + Math.max(...layer.map(({ height = 0 }) => height));
    for (const item of layer) Object.assign(item, { top, bottom });
    top = bottom + LAYER_GAP;
  }
}

function arrowPath([from, ...stops]) {
  const to = stops.at(-1);
  // Arrows into one box end side by side, in the order in which they arrive.
  const arrivals = to.above.toSorted((a, b) => a.x - b.x);
  const end = to.x + to.width * ((arrivals.indexOf(stops.at(-2) ?? from) + 1) / (arrivals.length + 1) - 0.5);
  let path = `M${from.x},${from.top + from.height}V${from.bottom}`;
  let x = from.x;
  for (const stop of stops) {
    const [next, middle] = [stop === to ? end : stop.x, stop.top - LAYER_GAP / 2 - 3];
    path += `C${x},${middle} ${next},${middle} ${next},${stop.top - 6}V${stop === to ? stop.top : stop.bottom}`;
    x = next;
  }
  return path;
}

function drawGraph(target) {
  const graph = DATA.graphs[target.dataset.finding];
  const boxes = graph.boxes.map((box) => ({
    ...box, above: [], below: [], lanes: [], height: box.lines.length * LINE_HEIGHT + 10,
    width: Math.max(...box.lines.map((line) => ruler.measureText(line).width)) + 20,
  }));
  const edges = graph.edges.map((ends) => ends.map((index) => boxes[index]));
  const layers = stackInLayers(boxes, edges, target.clientWidth);
  const routes = edges.map((edge) => route(edge, layers));
  place(layers, target.clientWidth);

  const svg = target.querySelector("svg");
  const [arrows, shapes] = svg.querySelectorAll(":scope > g");
  arrows.replaceChildren();
  shapes.replaceChildren();
  for (const stops of routes) addShape(arrows, "path", { d: arrowPath(stops) });
  for (const { kind, name, lines, x, top, width, height } of boxes) {
    const group = addShape(shapes, "g", { class: kind, transform: `translate(${x},${top})` });
    addShape(group, "title", {}, name);
    addShape(group, "rect", { x: -width / 2, width, height, rx: 6 });
    lines.forEach((line, index) => addShape(group, "text", { y: (index + 1) * LINE_HEIGHT + 1.5 }, line));
  }
  const left = Math.min(...layers.map(([first]) => first.x - first.width / 2)) - 4;
  const width = Math.max(...layers.map((layer) => layer.at(-1).x + layer.at(-1).width / 2)) + 4 - left;
  svg.setAttribute("viewBox", `${left} -4 ${width} ${layers[0][0].bottom + 8}`);
  // It shrinks only as far as its text can be read, and past that scrolls, starting at the blamed node.
  svg.style.width = `clamp(${width * 0.8}px, 100%, ${width}px)`;
  const blamed = boxes.find(({ kind }) => kind === "culprit") ?? boxes.at(-1);
  target.scrollLeft = ((blamed.x - left) / width) * target.scrollWidth - target.clientWidth / 2;
}

for (const target of document.querySelectorAll(".graph")) drawToWidth(target, () => drawGraph(target));
