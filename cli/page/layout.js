"use strict";

/* Lays boxes out in rows, from the top down. A box has `height`, and `inputs` and `outputs`: its
 * edges, each with the boxes `from` and `to`. Boxes come in running order. */

const BOX_WIDTH = 264;
const GAP_ACROSS = 18;
const GAP_DOWN = 30;
const MARGIN = 56;
const MOST_IN_A_ROW = 3;
const LANE_WIDTH = 10;
const MOST_LANES = 16;

function assignRows(boxes) {
  const rows = [];
  const laterRow = []; // for a full row, one nearer to the next that has room
  const put = (box, earliest) => {
    let index = earliest;
    while (laterRow[index]) index = laterRow[index];
    if (index > earliest) laterRow[earliest] = index;
    while (rows.length <= index) rows.push([]);
    box.row = index;
    if (rows[index].push(box) === MOST_IN_A_ROW) laterRow[index] = index + 1;
  };
  for (const box of boxes) {
    if (box.inputs.length === 0 && box.outputs.length > 0) continue;
    // A source waits for its first reader, so that it lies just above it.
    const sources = box.inputs.map((edge) => edge.from);
    const lowest = () => sources.reduce((row, from) => Math.max(row, from.row ?? -1), -1);
    const above = Math.max(lowest(), 0);
    for (const from of sources) if (from.row === undefined) put(from, above);
    put(box, sources.length > 0 ? lowest() + 1 : Math.max(rows.length - 1, 0));
  }
  return rows;
}

/* Each row is centred on x = 0, and ordered by where its boxes' inputs are. */
function placeRows(rows) {
  const pull = (box) => box.inputs.reduce((sum, edge) => sum + edge.from.x, 0) / box.inputs.length;
  let top = MARGIN;
  return rows.map((row) => {
    for (const box of row) box.x = pull(box) || 0;
    row.sort((left, right) => left.x - right.x);
    const pitch = BOX_WIDTH + GAP_ACROSS;
    row.forEach((box, place) => {
      box.x = (place - (row.length - 1) / 2) * pitch;
      box.y = top;
    });
    const bottom = top + Math.max(...row.map((box) => box.height));
    const half = (row.length * pitch - GAP_ACROSS) / 2;
    const band = { top, bottom, reach: { left: half, right: half } };
    top = bottom + GAP_DOWN;
    return band;
  });
}

/* Edges that pass rows go round them, in one lane for each box that they leave. Short lanes are
 * given out first, so that long ones enclose them. */
function assignLanes(boxes, bands) {
  const lastRow = (box) => box.outputs.reduce((row, edge) => Math.max(row, edge.to.row), 0);
  const spans = boxes.map((box) => ({ box, first: box.row + 1, end: lastRow(box) }));
  const widest = (MOST_IN_A_ROW * (BOX_WIDTH + GAP_ACROSS)) / 2 + MOST_LANES * LANE_WIDTH;
  spans.sort((one, other) => one.end - one.first - (other.end - other.first));
  for (const { box, first, end } of spans.filter((span) => span.end > span.first)) {
    const passed = bands.slice(first, end);
    const reach = (side) => passed.reduce((most, band) => Math.max(most, band.reach[side]), 0);
    const leaning = box.x || reach("left") - reach("right");
    const side = leaning < 0 ? "left" : "right";
    const distance = Math.min(reach(side) + LANE_WIDTH, widest);
    for (const band of passed) band.reach[side] = distance;
    box.lane = side === "left" ? -distance : distance;
  }
}

/* Sets `path`, and `end`: the x at which the edge meets its box. */
function route(edge, bands) {
  const { from, to } = edge;
  const inside = (x, box, slack) => Math.min(Math.max(x, box.x - slack), box.x + slack);
  const bend = (x0, x1, y) =>
    `V${y}C${x0},${y + GAP_DOWN * 0.8} ${x1},${y + GAP_DOWN * 0.2} ${x1},${y + GAP_DOWN}`;
  const passes = to.row > from.row + 1;
  const slack = BOX_WIDTH * (passes ? 0.42 : 0.25);
  const start = inside(passes ? from.lane : to.x, from, slack);
  edge.end = inside(passes ? from.lane : from.x, to, slack);
  edge.path = `M${start},${from.y + from.height}`;
  if (passes) edge.path += bend(start, from.lane, bands[from.row].bottom);
  edge.path += bend(passes ? from.lane : start, edge.end, to.y - GAP_DOWN);
}

/* Gives each box the `x` of its middle and the `y` of its top, and returns the size of the whole. */
function layOut(boxes) {
  const bands = placeRows(assignRows(boxes));
  assignLanes(boxes, bands);
  for (const box of boxes) for (const edge of box.outputs) route(edge, bands);
  const half = bands.reduce((most, { reach }) => Math.max(most, reach.left, reach.right), 0);
  return { width: 2 * (half + GAP_ACROSS), height: (bands.at(-1)?.bottom ?? 0) + MARGIN };
}
