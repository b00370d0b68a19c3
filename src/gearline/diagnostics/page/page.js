"use strict";
// Names come from the model, so they reach the page only as text nodes. Only what is in view is drawn.

const data = JSON.parse(document.getElementById("data").textContent);
const { tasks, blocks } = data;
const opTypes = new Map(data.opTypes);
const ROW = 24, LANE = 10, MOST_LANES = 16, MARGIN = 70, STREAM = 26, MOST_LISTED = 200;
const COLOURS = ["#3b7dd8", "#e8853a", "#3fa56b", "#a569c9", "#d9535f", "#2fa7b5", "#b9a22e", "#d873ae", "#8d6e55"];
const view = { from: 0, to: Math.max(tasks.length, 1), chosen: -1, matches: new Set() };

const $ = (selector) => document.querySelector(selector);
const ink = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const plural = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const time = (s) => (s >= 1e-3 ? `${(s * 1e3).toFixed(2)} ms` : `${(s * 1e6).toFixed(1)} µs`);

function bytes(n) {
  const [unit, scale] = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, scale]) => n >= scale) ?? [];
  return unit ? `${(n / scale).toFixed(1)} ${unit}` : `${Math.round(n)} B`;
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return [...groups].sort((a, b) => b[1].length - a[1].length);
}

const kinds = grouped(tasks, (task) => task.kind);
const colours = new Map(kinds.map(([kind], n) => [kind, COLOURS[n] ?? "#88929d"]));
const streamCount = largest(tasks.map((task) => task.stream)) + 1;
const arena = largest(blocks.map(([offset, size]) => offset + size));
const totalSeconds = sum(tasks.map((task) => task.seconds));

function swatch(kind) {
  const element = make("span", "swatch");
  element.style.background = colours.get(kind);
  return element;
}

// A result keeps a lane of the graph from its task down to its last reader. Those beyond the last lane share it.
tasks.forEach((task) => (task.readers = []));
tasks.forEach((task, n) => task.sources.forEach((source) => tasks[source].readers.push(n)));
const busyUntil = [];
tasks.forEach((task, n) => {
  const free = busyUntil.findIndex((end) => end <= n);
  task.lane = free >= 0 ? free : Math.min(busyUntil.length, MOST_LANES - 1);
  task.end = task.readers.at(-1) ?? n;
  busyUntil[task.lane] = Math.max(task.end, busyUntil[task.lane] ?? 0);
});

// Charts

function chart(id, height, paint) {
  const canvas = $(`#${id} canvas`), width = canvas.clientWidth, c = canvas.getContext("2d");
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  c.scale(devicePixelRatio, devicePixelRatio);
  c.font = "11px system-ui, sans-serif";
  c.textBaseline = "middle";
  const step = (width - MARGIN) / (view.to - view.from), x = (n) => MARGIN + (n - view.from) * step;
  const box = (first, last, top, tall, kind) => {
    const wide = (last + 1 - first) * step;
    c.fillStyle = colours.get(kind);
    c.fillRect(x(first), top, wide > 4 ? wide - 1 : Math.max(wide, 1), tall > 4 ? tall - 1 : Math.max(tall, 1));
  };
  const visible = tasks.map((task, n) => [task, n]).slice(Math.floor(view.from), Math.ceil(view.to));
  c.fillStyle = ink("--chosen");
  if (view.chosen >= 0) c.fillRect(x(view.chosen) - 1, 0, step + 2, height);
  const labels = paint({ c, x, box, step, visible, width });
  c.clearRect(0, 0, MARGIN, height);
  c.fillStyle = ink("--faint");
  c.textAlign = "right";
  for (const [text, y] of labels) c.fillText(text, MARGIN - 6, y);
}

function paintProfile({ box, visible }) {
  const most = largest(visible.map(([task]) => task.seconds)) || 1e-6;
  for (const [task, n] of visible) {
    const tall = (task.seconds / most) * 74;
    if (tall) box(n, n, 80 - tall, tall, task.kind);
  }
  return [[time(most), 7], ["0", 74]];
}

function paintStreams({ c, x, box, step, visible }) {
  const middle = (task) => (task.stream + 0.5) * STREAM;
  for (const [task, n] of visible) box(n, n, middle(task) - 7, 14, task.kind);
  c.strokeStyle = c.fillStyle = ink("--ink");
  c.globalAlpha = Math.min(Math.max(step / 10, 0.06), 0.9); // so that thousands of events do not hide the tasks
  tasks.forEach((task, n) => {
    for (const other of task.waits.filter((other) => n >= view.from && other <= view.to)) {
      const side = Math.sign(task.stream - tasks[other].stream) * 7, [endX, endY] = [x(n + 0.5), middle(task) - side];
      c.beginPath();
      c.moveTo(x(other + 0.5), middle(tasks[other]) + side);
      c.lineTo(endX, endY);
      c.stroke();
      if (step > 4) c.fillRect(endX - 2, endY - 2, 4, 4);
    }
  });
  c.globalAlpha = 1;
  return Array.from({ length: streamCount }, (_, n) => [`stream ${n}`, (n + 0.5) * STREAM]);
}

function paintMemory({ c, x, box, width }) {
  const y = (offset) => 170 - (offset / (arena || 1)) * 164;
  for (const [offset, size, first, last] of blocks) {
    if (last + 1 < view.from || first > view.to) continue;
    c.globalAlpha = view.chosen < 0 || (first <= view.chosen && view.chosen <= last) ? 1 : 0.55;
    box(first, last, y(offset + size), y(offset) - y(offset + size), tasks[first].kind);
  }
  c.globalAlpha = 1;
  c.fillStyle = ink("--faint");
  c.fillRect(MARGIN, 170, width, 0.5);
  const rough = Math.max((view.to - view.from) / 12, 1), power = 10 ** Math.floor(Math.log10(rough));
  const every = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  c.textAlign = "center";
  for (let n = Math.ceil(view.from / every) * every; n < view.to; n += every) c.fillText(n, Math.max(x(n + 0.5), MARGIN + 12), 181);
  return [["task", 181], ...(arena ? [0, 0.5, 1] : []).map((share) => [bytes(arena * share), y(arena * share) - (share ? 0 : 4)])];
}

function drawCharts() {
  if (data.profiled) chart("profile", 80, paintProfile);
  chart("streams", streamCount * STREAM, paintStreams);
  chart("memory", 190, paintMemory);
  $("#window").textContent = tasks.length ? `Tasks ${Math.floor(view.from)} to ${Math.ceil(view.to) - 1}` : "";
}

function setWindow(from, length) {
  const all = Math.max(tasks.length, 1), span = Math.min(Math.max(length, 8), all);
  view.from = Math.min(Math.max(from, 0), all - span);
  view.to = view.from + span;
  drawCharts();
}

function zoom(factor, fixed) {
  const inView = view.from <= view.chosen && view.chosen < view.to;
  fixed ??= inView ? view.chosen + 0.5 : (view.from + view.to) / 2;
  setWindow(fixed - (fixed - view.from) * factor, (view.to - view.from) * factor);
}

// The graph

function drawGraph() {
  const { scrollTop, clientHeight } = $("#graph"), gutter = (busyUntil.length + 1) * LANE;
  const first = Math.floor(scrollTop / ROW), end = Math.min(first + Math.ceil(clientHeight / ROW) + 1, tasks.length);
  const shape = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const svg = shape("svg", { width: gutter, height: (end - first) * ROW }), rows = [];
  const x = (task) => (task.lane + 1) * LANE, y = (n) => (n - first + 0.5) * ROW;
  svg.style.top = `${first * ROW}px`;
  tasks.slice(0, end).forEach((task, n) => {
    if (task.end < first || task.end === n) return;
    const turns = task.readers.filter((reader) => first <= reader && reader < end)
      .map((reader) => `M${x(task)},${y(reader - 0.7)}Q${x(task)},${y(reader)} ${x(tasks[reader])},${y(reader)}`);
    const line = `M${x(task)},${y(Math.max(n, first - 1))}V${y(Math.min(task.end - 0.7, end))}`;
    svg.append(shape("path", { d: line + turns.join(""), stroke: colours.get(task.kind) }));
  });
  for (let n = first; n < end; n++) {
    const task = tasks[n], steps = task.nodes.map((node) => opTypes.get(node) ?? "?");
    const row = make("div", `row${n === view.chosen ? " chosen" : view.matches.has(n) ? " match" : ""}`,
      make("span", "number", n), make("span", "kind", task.kind),
      make("span", "nodes", task.nodes[0] ?? "copy", make("span", "type", `  ${steps.join(" + ")}`)),
      make("span", "type", task.writes[0]?.[1] ?? ""), data.profiled ? make("span", "time", time(task.seconds)) : "");
    row.style.top = `${n * ROW}px`;
    row.style.paddingLeft = `${gutter}px`;
    row.onclick = () => choose(n);
    rows.push(row);
    svg.append(shape("circle", { cx: x(task), cy: y(n), r: 4, fill: colours.get(task.kind) }));
  }
  $("#rows").replaceChildren(...rows, svg);
}

function listed(items, show) {
  const rest = items.length - MOST_LISTED;
  return [...items.slice(0, MOST_LISTED).map(show), ...(rest > 0 ? [make("li", "hint", `and ${rest} more`)] : [])];
}

function drawDetails() {
  const link = (n) => Object.assign(make("button", "", `${n} ${tasks[n].kind}`), { onclick: () => choose(n) });
  const links = (title, items) => (items.length ? [make("h2", "", title), ...listed(items, link)] : []);
  const pair = ([name, type]) => make("li", "", name, make("span", "type", ` ${type}`));
  const list = (title, items) => (items.length ? [make("h2", "", title), make("ul", "", ...listed(items, pair))] : []);
  const task = tasks[view.chosen];
  if (!task) {
    const slowest = data.profiled ? [...tasks.keys()].sort((a, b) => tasks[b].seconds - tasks[a].seconds) : [];
    $("#details").replaceChildren(make("p", "hint", "Select a task to see its nodes and values."), ...links("Slowest tasks", slowest.slice(0, 12)));
    return;
  }
  const live = sum(blocks.filter(([, , first, last]) => first <= view.chosen && view.chosen <= last).map(([, size]) => size));
  const facts = [`Stream ${task.stream}`, task.stage && `stage ${task.stage}`, data.gears > 1 && `gear ${task.gear}`,
    data.profiled && `${time(task.seconds)} (${((100 * task.seconds) / (totalSeconds || 1)).toFixed(1)}%)`, `${bytes(live)} of buffers live`];
  $("#details").replaceChildren(
    make("h2", "", swatch(task.kind), `Task ${view.chosen}: ${task.kind}`), make("p", "", facts.filter(Boolean).join(", ")),
    ...list("Nodes", task.nodes.map((node) => [node, opTypes.get(node) ?? ""])),
    ...list("Reads", task.reads), ...list("Writes", task.writes), ...links("Reads from", task.sources),
    ...links("Read by", task.readers), ...links("Waits for the events of", task.waits), make("p", "hint", task.kernel));
}

function choose(n) {
  if (!tasks[n]) return;
  const graph = $("#graph"), span = view.to - view.from;
  view.chosen = n;
  if (n * ROW < graph.scrollTop || (n + 1) * ROW > graph.scrollTop + graph.clientHeight) graph.scrollTop = n * ROW - graph.clientHeight / 2;
  setWindow(n < view.from || n >= view.to ? n - span / 2 : view.from, span);
  drawGraph();
  drawDetails();
}

function search() {
  const wanted = $("#search").value.toLowerCase();
  const words = (task) => [task.kind, ...task.nodes, ...task.nodes.map((node) => opTypes.get(node) ?? ""), ...task.writes.map(([name]) => name)];
  view.matches = new Set([...tasks.keys()].filter((n) => wanted && words(tasks[n]).some((word) => word.toLowerCase().includes(wanted))));
  $("#matches").textContent = wanted && `${plural(view.matches.size, "task")}. Enter goes to the next.`;
  choose([...view.matches][0]);
  drawGraph();
}

// The rest of the page, and what the user does

document.title = `${data.title} · Gearline`;
$("#title").textContent = data.title;
$("#facts").textContent = [plural(tasks.length, "task"), data.gears > 1 && plural(data.gears, "gear"), `for ${data.target}`,
  `${bytes(data.weights)} of weights`, `${bytes(data.code)} of code`].filter(Boolean).join(" · ");
$("#legend").append(...kinds.map(([kind, members]) => make("span", "", swatch(kind), `${kind} ${members.length}`)));
$("#profile").hidden = !data.profiled;
$("#profile span").textContent = `${time(totalSeconds)} in all, in the mean run`;
$("#streams span").textContent = `${plural(streamCount, "stream")}, ${plural(sum(tasks.map((task) => task.waits.length)), "wait")} for an event`;
const typical = Object.entries(data.typical).map(([dim, length]) => `${dim} = ${length}`).join(", ");
$("#memory span").textContent = `${bytes(arena)} shared by ${plural(blocks.length, "buffer")}${typical && `, at ${typical}`}`;
$("#rows").style.height = `${tasks.length * ROW}px`;
$("#missed").hidden = !data.missed.length;
for (const [cause, members] of grouped(data.missed, ({ fusion, reason }) => `${fusion}: ${reason}`)) {
  const nodes = make("ul", "", ...listed(members, ({ node }) => make("li", "", node)));
  $("#missed").append(make("details", "", make("summary", "", `${cause} (${plural(members.length, "node")})`), nodes));
}

for (const canvas of document.querySelectorAll("canvas")) {
  const perPixel = () => (view.to - view.from) / (canvas.clientWidth - MARGIN);
  const taskAt = (event) => view.from + (event.offsetX - MARGIN) * perPixel();
  let drag = null;
  canvas.onpointerdown = (event) => {
    drag = { x: event.clientX, from: view.from, moved: false };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    canvas.title = tasks[Math.floor(taskAt(event))]?.nodes.slice(0, 8).join("\n") ?? "";
    if (drag && (drag.moved ||= Math.abs(event.clientX - drag.x) > 3)) setWindow(drag.from - (event.clientX - drag.x) * perPixel(), view.to - view.from);
  };
  canvas.onpointerup = (event) => {
    if (drag && !drag.moved) choose(Math.floor(taskAt(event)));
    drag = null;
  };
  canvas.onwheel = (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(event.deltaY > 0 ? 1.3 : 1 / 1.3, taskAt(event));
  };
}
$("#zoom-in").onclick = () => zoom(1 / 3);
$("#zoom-out").onclick = () => zoom(3);
$("#zoom-all").onclick = () => setWindow(0, tasks.length);
$("#graph").onscroll = drawGraph;
$("#graph").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  choose(view.chosen + step);
};
$("#search").oninput = search;
$("#search").onkeydown = (event) => {
  if (event.key === "Enter") choose([...view.matches].find((n) => n > view.chosen) ?? [...view.matches][0]);
};
window.onresize = drawCharts;

// An address that ends in "#1200" opens at that task.
window.onhashchange = () => {
  const n = Number.parseInt(location.hash.slice(1), 10);
  if (tasks[n]) setWindow(n - 40, 80);
  choose(n);
};
drawGraph();
drawDetails();
drawCharts();
window.onhashchange();
