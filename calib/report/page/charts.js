"use strict";
const data = JSON.parse(document.getElementById("charts").textContent);
const MARGIN = { left: 52, right: 12, top: 14, bottom: 36 };
// Layers that add no error would otherwise flatten the rest of the chart.
const [LOWEST_DB, HIGHEST_DB] = [-20, 70];

function extent(values) {
  const finite = values.filter(Number.isFinite);
  const [low, high] = finite.length ? [Math.min(...finite), Math.max(...finite)] : [0, 1];
  const pad = (high - low) * 0.04 || Math.abs(high) * 0.1 || 1;
  return [low - pad, high + pad];
}

function ticks([low, high], count, least = 0) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.99));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function short(value) {
  const size = Math.abs(value);
  return size && (size >= 1e5 || size < 1e-3) ? Number(value.toPrecision(3)).toExponential() : String(Number(value.toPrecision(5)));
}

// Draws the axes, and returns the scales with a function that adds a shape.
function frame(host, across, up) {
  const { clientWidth: width, clientHeight: height } = host;
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  // So that it shrinks to the paper's width.
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  host.replaceChildren(svg);
  const add = (tag, attributes, text) => {
    const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
    if (text !== undefined) shape.textContent = text;
    return shape;
  };
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const scale = ([low, high], from, to) => (value) => from + ((value - low) / (high - low)) * (to - from);
  const [x, y] = [scale(across.range, left, right), scale(up.range, bottom, top)];
  for (const value of ticks([up.range[0], up.last ?? up.range[1]], 5, up.least)) {
    add("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) });
    add("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, (up.format ?? short)(value));
  }
  for (const value of ticks(across.range, Math.max(2, width / 80), across.least)) {
    add("text", { x: x(value), y: bottom + 15, "text-anchor": "middle" }, short(value));
  }
  add("text", { x: (left + right) / 2, y: height - 5, "text-anchor": "middle" }, across.title);
  add("text", { transform: `translate(10 ${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, up.title);
  const box = (kind, x1, x2, y1, y2) => add("rect", { class: kind, x: x1, y: y1, width: Math.max(1, x2 - x1), height: Math.max(1, y2 - y1) });
  return { add, box, x, y, left, right, top, bottom };
}

function drawOutput(host) {
  const points = data.outputs[host.dataset.output].filter((point) => point.every(Number.isFinite));
  const range = extent(points.flat());
  const { add, x, y } = frame(host, { range, title: "float" }, { range, title: "quantized" });
  add("line", { class: "guide", x1: x(range[0]), y1: y(range[0]), x2: x(range[1]), y2: y(range[1]) });
  for (const [wanted, got] of points) add("circle", { class: "point", cx: x(wanted), cy: y(got), r: 2.2 });
}

// At first, the axis on which the plans differ more.
const spread = (axis) => Math.max(...data.trades.plans.map((plan) => plan[axis])) / Math.min(...data.trades.plans.map((plan) => plan[axis]));
let tradeAxis = data.trades && spread("size") > spread("speed") ? "size" : "speed";

function drawTrades(host) {
  const { plans, float, limits } = data.trades;
  const bySize = tradeAxis === "size";
  for (const button of document.querySelectorAll("[data-axis]")) button.setAttribute("aria-pressed", button.dataset.axis === tradeAxis);
  const [unit, name] = !bySize ? [1] : float.size >= 1e6 ? [1e6, "MB"] : [1e3, "kB"];
  const place = (model) => (model[tradeAxis] === null ? null : model[tradeAxis] / unit);
  const places = [...plans, float, limits].map(place).filter(Number.isFinite);
  // A margin of a tenth keeps sizes that hardly differ from looking far apart.
  const range = extent([Math.min(...places) * 0.9, Math.max(...places) * 1.1]);
  const title = bySize ? `size in ${name} (less is better)` : "times the float model's speed";
  const [low, high] = extent([...plans, limits].flatMap(({ fidelity }) => (fidelity === null ? [] : [fidelity - 1, fidelity + 1])));
  // Float has no error, so it stands above the scale.
  const exact = high + (high - low) * 0.12;
  const up = { range: [low, high + (high - low) * 0.18], last: high, title: "fidelity in dB (higher is better)" };
  const { add, box, x, y, left, right, top, bottom } = frame(host, { range, title }, up);
  add("text", { x: left - 6, y: y(exact) + 4, "text-anchor": "end" }, "exact");
  if (limits.fidelity !== null) {
    const level = y(limits.fidelity);
    box("outside", left, right, level, bottom);
    add("line", { class: "limit", x1: left, x2: right, y1: level, y2: level });
    add("text", { class: "limit", x: left + 4, y: level - 5 }, `limit on ${limits.name}`);
  }
  if (place(limits) !== null) {
    const edge = x(place(limits));
    box("outside", bySize ? edge : left, bySize ? right : edge, top, bottom);
    add("line", { class: "limit", x1: edge, x2: edge, y1: top, y2: bottom });
    const isLeft = edge < (left + right) / 2;
    add("text", { class: "limit", x: edge + (isLeft ? 4 : -4), y: bottom - 5, "text-anchor": isLeft ? "start" : "end" }, `limit on ${tradeAxis}`);
  }
  const [floatX, floatY] = [x(place(float)), y(exact)];
  add("line", { class: "guide", x1: floatX, x2: floatX, y1: floatY, y2: bottom });
  add("rect", { class: "float", x: floatX - 5, y: floatY - 5, width: 10, height: 10 });
  const isLeft = floatX < (left + right) / 2;
  add("text", { x: floatX + (isLeft ? 9 : -9), y: floatY + 4, "text-anchor": isLeft ? "start" : "end" }, "float");
  const rank = (plan) => (plan.chosen ? 2 : plan.number ? 1 : 0);
  for (const plan of plans.toSorted((a, b) => rank(a) - rank(b))) {
    const [cx, cy, kind] = [x(place(plan)), y(plan.fidelity), ["own", "kept", "top"][rank(plan)]];
    add("circle", { class: kind, cx, cy, r: plan.number ? 8 : 3 });
    if (plan.number) add("text", { class: "number", x: cx, y: cy + 4, "text-anchor": "middle" }, plan.number);
  }
}

let layerShown = -1;

function drawDepth(host) {
  const capped = (decibels) => Math.max(LOWEST_DB, Math.min(HIGHEST_DB, decibels));
  const layers = data.layers.map(([name, own, accumulated, rank]) => ({ name, own, accumulated, rank }));
  const range = extent(layers.flatMap((layer) => [capped(layer.own), capped(layer.accumulated)]));
  const across = { range: [0.5, layers.length + 0.5], least: 1, title: "measured layers, first to last" };
  const { add, x, y, left, right, top, bottom } = frame(host, across, { range, title: "SQNR in dB (higher is better)" });
  const all = layers.flatMap((layer) => [layer.own, layer.accumulated]);
  for (const [cap, words] of [[HIGHEST_DB, "or more"], [LOWEST_DB, "or less"]]) {
    if (!all.some((decibels) => decibels !== cap && capped(decibels) === cap)) continue;
    add("line", { class: "guide", x1: left, x2: right, y1: y(cap), y2: y(cap) });
    add("text", { class: "cap", x: left + 4, y: y(cap) - 7 }, `${cap} dB ${words}`);
  }
  const cursor = add("line", { class: "guide", y1: top, y2: bottom, visibility: "hidden" });
  add("polyline", { class: "trace", points: layers.map((layer, i) => `${x(i + 1)},${y(capped(layer.accumulated))}`).join(" ") });
  layers.forEach(({ own, rank }, index) => {
    const [cx, cy, isTop] = [x(index + 1), y(capped(own)), rank !== null && rank <= 3];
    add("circle", { class: isTop ? "top" : "own", cx, cy, r: isTop ? 5 : layers.length > 100 ? 2 : 3 });
    if (isTop) add("text", { class: "top", x: cx + 8, y: cy + 4 }, rank);
  });
  const show = (index) => {
    layerShown = Math.max(0, Math.min(layers.length - 1, index));
    const { name, own, accumulated } = layers[layerShown];
    const words = (decibels) => (decibels >= 200 ? "exact" : `${decibels.toFixed(1)} dB`);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(layerShown + 1));
    cursor.removeAttribute("visibility");
    document.getElementById("depth-readout").textContent = `${name}: ${words(own)} on its own, ${words(accumulated)} in the model`;
  };
  host.onpointermove = host.onpointerdown = (event) => {
    show(Math.floor(((event.clientX - host.getBoundingClientRect().left - left) / (right - left)) * layers.length));
  };
  host.onkeydown = (event) => {
    const target = { ArrowLeft: layerShown - 1, ArrowRight: layerShown + 1, Home: 0, End: layers.length }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    show(target);
  };
}

let tensorShown = data.firstTensor;

function drawHistogram(host) {
  const { histogram, observed, range } = data.tensors[tensorShown];
  const across = { range: extent([...observed, ...range]), title: "value" };
  const format = (power) => (power < 0 ? "" : power < 4 ? String(10 ** power) : `1e${power}`);
  const up = { range: [-0.4, Math.log10(Math.max(10, ...histogram)) + 0.1], least: 1, format, title: "count" };
  const { box, x, y, top, bottom } = frame(host, across, up);
  box("band", x(range[0]), x(range[1]), top, bottom);
  const width = (observed[1] - observed[0]) / histogram.length;
  histogram.forEach((count, index) => {
    const [from, to] = [observed[0] + index * width, observed[0] + (index + 1) * width];
    const clipped = (from + to) / 2 < range[0] || (from + to) / 2 > range[1];
    if (count) box(clipped ? "top" : "kept", x(from), x(to) - 1, y(Math.log10(count)), bottom);
  });
}

function drawBatches(host) {
  const { batch, min, max, range } = data.tensors[tensorShown];
  const across = { range: [(batch[0] ?? 0) - 0.6, (batch.at(-1) ?? 0) + 0.6], least: 1, title: "batch" };
  const { add, box, x, y, left, right } = frame(host, across, { range: extent([...min, ...max, ...range]), title: "value" });
  box("band", left, right, y(range[1]), y(range[0]));
  const half = Math.min(8, ((right - left) / Math.max(1, batch.length)) * 0.33);
  batch.forEach((number, index) => {
    const [low, high, from, to] = [min[index], max[index], x(number) - half, x(number) + half];
    const bars = [box("kept", from, to, y(high), y(low))];
    if (y(range[1]) - y(high) > 1) bars.push(box("top", from, to, y(high), y(Math.max(low, range[1]))));
    if (y(low) - y(range[0]) > 1) bars.push(box("top", from, to, y(Math.min(high, range[0])), y(low)));
    for (const bar of bars) bar.append(add("title", {}, `${data.batches[number] ?? number}: ${low} to ${high}`));
  });
}

function listBatches(list) {
  const { batch, min, max } = data.tensors[tensorShown];
  const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  list.replaceChildren();
  batch.forEach((number, index) => {
    list.appendChild(element("li", "")).append(element("code", data.batches[number] ?? number), element("span", `${min[index]} to ${max[index]}`));
  });
}

function showTensor(index) {
  tensorShown = index;
  listBatches(document.getElementById("batch-figures"));
  document.getElementById("tensor-name").textContent = data.tensors[index].name;
  document.getElementById("tensor-parameters").textContent = data.tensors[index].parameters;
  for (const button of document.querySelectorAll("[data-tensor]")) {
    button.setAttribute("aria-pressed", Number(button.dataset.tensor) === index);
  }
  drawHistogram(document.getElementById("histogram"));
  drawBatches(document.getElementById("batches"));
}

function drawAll() {
  document.querySelectorAll("[data-output]").forEach(drawOutput);
  document.querySelectorAll("#trade-chart").forEach(drawTrades);
  document.querySelectorAll("#depth-chart").forEach(drawDepth);
  if (data.tensors.length) showTensor(tensorShown);
}

drawAll();
addEventListener("resize", drawAll);
