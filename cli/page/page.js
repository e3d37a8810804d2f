/* Draws the plan. Names come from the model's file, so they only ever become text nodes. */

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("plan").textContent);

const COLOURS = new Map([
  ["cuda", "#2f9e44"],
  ["webgpu", "#2f74e0"],
  ["cpu", "#0e9aa7"],
  ["cpu_ref", "#e8801a"],
]);
const PLUGIN_COLOUR = "#8a5cd6";
const PORT_COLOUR = "#8a93a3";
const VIEWS = new Set(["Cast", "Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"]);
const LINE_HEIGHT = 21;
const MOST_OP_LINES = 2;
const MOST_LISTED = 8;

/* ---- Words and elements ---- */

function scaled(value, units) {
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit < units.length - 1; unit++) value /= 1000;
  return `${Number(value.toPrecision(3))} ${units[unit]}`;
}

const bytesText = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB"]);
const timeText = (microseconds) => scaled(microseconds, ["µs", "ms", "s"]);
const percent = (share) => `${(share * 100).toFixed(share < 0.1 ? 1 : 0)}%`;
const counted = (count, word) => `${count} ${word}${count === 1 ? "" : "s"}`;
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const colourOf = (backend) => COLOURS.get(backend) ?? PLUGIN_COLOUR;

function make(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

/* The end of a name says the most, so it is the start that is cut. */
const makeName = (name, className = "") => make("span", `clipped name ${className}`, make("bdi", "", name));

function coloured(element, colour) {
  element.style.setProperty("--colour", colour);
  return element;
}

function makeShape(tag, attributes) {
  const made = document.createElementNS(byId("edges").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/* ---- Boxes and edges ---- */

/* Each operator once, with its count, in as many lines as fit. Those that compute come first. */
function opLines(nodes) {
  const counts = new Map();
  const ordered = [...nodes].sort((one, other) => VIEWS.has(one.op) - VIEWS.has(other.op));
  for (const { op } of ordered) counts.set(op, (counts.get(op) ?? 0) + 1);
  const labels = [...counts].map(([op, count]) => (count > 1 ? `${op} ×${count}` : op));
  const lines = [[]];
  let room = BOX_WIDTH - 24;
  for (const [index, label] of labels.entries()) {
    const width = label.length * 6.6 + 13;
    const isLastLine = lines.length === MOST_OP_LINES;
    const spare = isLastLine && index < labels.length - 1 ? 34 : 0;
    if (width + spare > room && lines.at(-1).length > 0) {
      if (isLastLine) return [...lines.slice(0, -1), [...lines.at(-1), `+${labels.length - index}`]];
      lines.push([]);
      room = BOX_WIDTH - 24;
    }
    lines.at(-1).push(label);
    room -= width;
  }
  return lines;
}

function launchBox(step) {
  const nodes = step.nodes.map((index) => plan.nodes[index]);
  const fallback = nodes.find((node) => node.isFallback);
  const lines = nodes.length > 0 ? opLines(nodes) : [["copy"]];
  const box = { step, nodes, fallback, lines, inputs: [], outputs: [] };
  box.name = nodes.at(-1)?.name ?? step.kind;
  box.colour = colourOf(step.backend);
  box.time = Math.max(step.microseconds ?? 0, 0);
  box.height = 10 + LINE_HEIGHT * (1 + lines.length + (fallback ? 1 : 0));
  for (const node of nodes) node.box ??= box;
  return box;
}

function portBox(ports, name, note) {
  if (!ports.has(name))
    ports.set(name, { name, note, colour: PORT_COLOUR, height: 30, inputs: [], outputs: [] });
  return ports.get(name);
}

function connect(launches) {
  const shapes = new Map(plan.inputs.map((input) => [input.name, `${input.type} ${input.shape}`]));
  const [inputs, outputs] = [new Map(), new Map()];
  for (const flow of plan.flows) {
    const from = launches[flow.from] ?? portBox(inputs, flow.name, shapes.get(flow.name) ?? "");
    const to = launches[flow.to] ?? portBox(outputs, flow.name, bytesText(flow.bytes));
    const edge = { ...flow, from, to };
    from.outputs.push(edge);
    to.inputs.push(edge);
  }
  return [...inputs.values(), ...launches, ...outputs.values()];
}

/* A value is copied to each memory once, however many launches there read it. */
function findCopies(boxes) {
  const place = (box) => (box.step?.device ? box.step.backend : "host");
  const copies = new Map();
  for (const edge of boxes.flatMap((box) => box.inputs).filter((flow) => flow.copy)) {
    edge.way = `${place(edge.from)} → ${place(edge.to)}`;
    const key = `${edge.way} ${edge.name}`;
    if (!copies.has(key)) copies.set(key, edge);
  }
  return [...copies.values()];
}

for (const index of plan.fallbacks) plan.nodes[index].isFallback = true;
const launches = plan.steps.map(launchBox);
const boxes = connect(launches);
const copies = findCopies(boxes);
const slowest = [...launches].sort((one, other) => other.time - one.time);
const totalTime = sum(launches, (box) => box.time);
const size = layOut(boxes);

/* ---- The graph ---- */

const reasonsOf = (node) => node.declined.map(({ backend, reason }) => `${backend}: ${reason}`);

function drawLaunch(box) {
  const time = box.step.microseconds === undefined ? "" : timeText(box.time);
  const kind = box.step.kind === "node" ? box.step.backend : box.step.kind;
  const name = makeName(box.name, "faint");
  const drawn = make("div", box.fallback ? "box fallback" : "box");
  drawn.append(make("div", "", make("b", "", kind), name, make("span", "time", time)));
  for (const line of box.lines)
    drawn.append(make("div", "ops", ...line.map((label) => make("span", "op clipped", label))));
  if (box.fallback)
    drawn.append(make("div", "reason", make("span", "clipped", box.fallback.declined.at(-1).reason)));
  if (box.time > 0)
    drawn.appendChild(make("span", "bar")).style.width = `${(100 * box.time) / slowest[0].time}%`;
  return drawn;
}

function drawPort(box) {
  const parts = [make("b", "clipped", box.name), make("span", "faint", box.note)];
  return make("div", "box port", make("div", "", ...parts));
}

function drawGraph() {
  const shapes = makeShape("g", { transform: `translate(${size.width / 2},0)` });
  const drawn = document.createDocumentFragment();
  for (const box of boxes) {
    box.element = coloured(box.step ? drawLaunch(box) : drawPort(box), box.colour);
    box.element.title = box.name;
    box.element.onclick = () => choose(box);
    Object.assign(box.element.style, {
      left: `${box.x + (size.width - BOX_WIDTH) / 2}px`,
      top: `${box.y}px`,
      width: `${BOX_WIDTH}px`,
      height: `${box.height}px`,
    });
    drawn.append(box.element);
    for (const edge of box.inputs)
      edge.element = shapes.appendChild(makeShape("path", { d: edge.path, class: edge.copy ? "copy" : "" }));
  }
  const isCounted = new Set(copies);
  for (const box of new Set(copies.map((edge) => edge.to))) {
    const arriving = box.inputs.filter((edge) => isCounted.has(edge));
    const label = makeShape("text", { x: arriving[0].end + 9, y: box.y - 6 });
    label.append(`copy ${bytesText(sum(arriving, (edge) => edge.bytes))}`);
    shapes.append(label);
  }
  byId("edges").append(shapes);
  byId("graph").append(drawn);
}

let zoom = 1;

function zoomTo(wanted) {
  const viewport = byId("viewport");
  const middle = (viewport.scrollTop + viewport.clientHeight / 2) / zoom;
  zoom = Math.min(Math.max(wanted, 0.1), 2);
  byId("graph").style.transform = `scale(${zoom})`;
  byId("extent").style.width = `${size.width * zoom}px`;
  byId("extent").style.height = `${size.height * zoom}px`;
  if (viewport.scrollTop > 0) viewport.scrollTop = middle * zoom - viewport.clientHeight / 2;
}

/* ---- The timeline ---- */

let chosen = null;

/* Each launch is as wide as its time, or as any other if there are no times. */
function timelineSpans(width) {
  let left = 0;
  return launches.map((box) => {
    const share = totalTime > 0 ? box.time / totalTime : 1 / launches.length;
    left += share * width;
    return { box, left: left - share * width, right: left };
  });
}

function drawTimeline() {
  const canvas = byId("timeline");
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const spans = timelineSpans(canvas.clientWidth);
  // Fallbacks are drawn last, so that even the shortest shows.
  for (const { box, left, right } of [...spans, ...spans.filter((span) => span.box.fallback)]) {
    pen.fillStyle = box.colour;
    pen.fillRect(left, 0, Math.max(right - left - 1, box.fallback ? 2 : 1), 18);
  }
  const marked = spans.find((span) => span.box === chosen);
  pen.fillStyle = getComputedStyle(canvas).color;
  if (marked) pen.fillRect(marked.left, 21, Math.max(marked.right - marked.left - 1, 4), 4);
}

/* ---- The panel ---- */

function row(label, amount) {
  return make("div", "row", makeName(label, "faint"), make("span", "amount", amount));
}

function linkTo(box, label, amount) {
  const swatch = coloured(make("span", "swatch"), box?.colour ?? PORT_COLOUR);
  const text = [makeName(label), make("span", "amount faint", amount)];
  const link = make("button", "row", swatch, ...text);
  link.title = label;
  link.onclick = () => box && goTo(box);
  return link;
}

/* The first few items, and a button that shows ten times as many. */
function list(items, show, most = MOST_LISTED) {
  const listed = make("div", "", ...items.slice(0, most).flatMap(show));
  if (items.length > most) {
    const more = listed.appendChild(make("button", "row faint", `${items.length - most} more…`));
    more.onclick = () => listed.replaceWith(list(items, show, most * 10));
  }
  return listed;
}

function fill(id, title, ...children) {
  byId(id).replaceChildren(make("h2", "", title), ...children);
}

function describeLaunch({ step, time, nodes }) {
  const ofPeak = (share) => (share ? `, ${percent(share)} of peak` : "");
  const rows = [row("Runs on", `${step.backend}, stage ${step.stage}${step.captured ? ", captured" : ""}`)];
  if (time > 0) rows.push(row("Time", `${timeText(time)}, ${percent(time / totalTime)} of all`));
  if (time > 0 && step.operations > 0) {
    const rate = scaled(step.operations / time, ["MFLOP/s", "GFLOP/s", "TFLOP/s"]);
    rows.push(row("Arithmetic", rate + ofPeak(step.arithmetic_share)));
  }
  if (time > 0 && step.bytes > 0) {
    const rate = scaled(step.bytes / time, ["MB/s", "GB/s", "TB/s"]);
    rows.push(row("Memory", rate + ofPeak(step.memory_share)));
  }
  const weights = step.weight_bytes > 0 ? ` + ${bytesText(step.weight_bytes)} of weights` : "";
  rows.push(row("Reads", bytesText(step.read_bytes) + weights));
  if (step.written_bytes > 0) rows.push(row("Writes", bytesText(step.written_bytes)));
  const member = (node) => [
    Object.assign(row(node.name, node.op), { title: node.name }),
    ...reasonsOf(node).map((reason) => make("p", node.isFallback ? "reason" : "faint", reason)),
  ];
  return [...rows, make("h2", "members", counted(nodes.length, "node")), list(nodes, member, 4)];
}

function mark(box, isChosen) {
  for (const part of box ? [box, ...box.inputs, ...box.outputs] : [])
    part.element.classList.toggle("chosen", isChosen);
}

function choose(box) {
  mark(chosen, false);
  mark(box, true);
  chosen = box;
  const facts = box.step ? describeLaunch(box) : [make("p", "faint", box.note)];
  fill("details", "Selected", make("p", "", make("b", "", box.name)), ...facts);
  drawTimeline();
}

function goTo(box) {
  choose(box);
  box.element.scrollIntoView({ block: "center", inline: "nearest" });
}

function search(text) {
  const wanted = text.toLowerCase();
  const fits = (node) => node.name.toLowerCase().includes(wanted) || node.op.toLowerCase() === wanted;
  const found = wanted ? plan.nodes.filter(fits) : [];
  // A node that only renames or reshapes a value may be in no launch.
  const where = (node) => (node.box || node.backend === "folded" ? node.backend : "no launch");
  const show = (node) => linkTo(node.box, node.name, `${node.op}, ${where(node)}`);
  byId("matches").replaceChildren();
  if (wanted) fill("matches", `${found.length} found`, list(found, show));
  return found.find((node) => node.box)?.box;
}

function drawFallbacks() {
  const groups = new Map();
  for (const node of plan.fallbacks.map((index) => plan.nodes[index])) {
    const reason = reasonsOf(node).join("; ");
    if (!groups.has(reason)) groups.set(reason, []);
    groups.get(reason).push(node);
  }
  const link = (node) => linkTo(node.box, node.name, node.op);
  const show = ([reason, nodes]) => [make("p", "reason", reason), list(nodes, link, 3)];
  const none = make("p", "faint", "Every node runs on the first backend.");
  fill("fallbacks", "Fallbacks", groups.size > 0 ? list([...groups], show) : none);
}

function drawPanel() {
  drawFallbacks();
  const largest = [...copies].sort((one, other) => other.bytes - one.bytes);
  const showCopy = (edge) => linkTo(edge.to, edge.name, `${edge.way}, ${bytesText(edge.bytes)}`);
  if (copies.length > 0) fill("copies", "Copies", list(largest, showCopy, 3));
  const showTime = (box) => linkTo(box, box.name, timeText(box.time));
  const untimed = make("p", "faint", `Not timed: ${plan.untimed}`);
  fill("slowest", "Slowest launches", plan.untimed ? untimed : list(slowest, showTime));
}

function drawHeading() {
  document.title = `${plan.model} · gx plan`;
  byId("model").append(plan.model);
  const devices = [...new Map(plan.steps.map((step) => [step.backend, step.device]))];
  for (const [backend, device] of devices.sort((one, other) => !one[1] - !other[1])) {
    const count = plan.nodes.filter((node) => node.backend === backend).length;
    const note = make("span", "faint clipped", `${device ?? "host"}, ${counted(count, "node")}`);
    const swatch = coloured(make("span", "swatch"), colourOf(backend));
    byId("backends").append(make("div", "", swatch, make("b", "", backend), note));
  }
  const totals = [
    ["nodes", plan.nodes.length],
    ["folded", plan.nodes.filter((node) => node.backend === "folded").length],
    ["launches", launches.length],
    ["fallbacks", plan.fallbacks.length],
    ["in launches", plan.untimed ? "–" : timeText(totalTime)],
    ["weights", bytesText(plan.weight_bytes)],
    ["to work in", bytesText(plan.working_bytes)],
  ];
  for (const [label, value] of totals)
    byId("totals").append(make("div", "", make("dt", "", label), make("dd", "", value)));
}

drawHeading();
drawGraph();
drawPanel();
drawTimeline();
zoomTo(Math.max(Math.min(byId("viewport").clientWidth / (size.width + GAP_ACROSS), 1), 0.6));

window.onresize = drawTimeline;
byId("smaller").onclick = () => zoomTo(zoom / 1.4);
byId("larger").onclick = () => zoomTo(zoom * 1.4);
byId("search").oninput = (event) => search(event.target.value);
byId("search").onkeydown = (event) => {
  const first = event.key === "Enter" && search(event.target.value);
  if (first) goTo(first);
};
byId("timeline").onclick = (event) => {
  const span = timelineSpans(event.target.clientWidth).find(({ right }) => event.offsetX <= right);
  if (span) goTo(span.box);
};
