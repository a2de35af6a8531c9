// Everything from the consumer goes into the page through textContent, so it stays text.
"use strict";

const period = 1000; // ms between two updates
const mostRows = 200; // those that need attention come first, and the filter finds the others

const byId = (id) => document.getElementById(id);
const count = (n) => (n < 0 ? "?" : n.toLocaleString("en"));
const nameOf = (p) => `${p.topic}/${p.partition}`;
const sum = (partitions, field) => partitions.reduce((total, p) => total + Math.max(p[field], 0), 0);

function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${Math.floor(seconds / size)} ${unit}`;
  }
  return `${Math.max(Math.floor(seconds), 0)} s`;
}

function element(tag, text, ...children) {
  const made = document.createElement(tag);
  made.textContent = text;
  made.append(...children);
  return made;
}

// setText leaves the same text alone, so that a selection in it outlasts the update.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// partitionsOf joins the lists of the statistics. A partition with no start position is only among the held.
function partitionsOf(stats) {
  const all = new Map(stats.partitions.map((p) => [nameOf(p), { ...p, unfinished: [] }]));
  for (const held of stats.held ?? []) {
    const unstarted = { ...held, committed: -1, dispatched: -1, pending: -1, lag: -1, lag_seconds: 0, unfinished: [] };
    all.set(nameOf(held), { ...(all.get(nameOf(held)) ?? unstarted), held });
  }
  for (const range of stats.unfinished ?? []) all.get(nameOf(range)).unfinished.push(range);
  return [...all.values()];
}

function noteOf(p, stats, now) {
  const notes = [];
  if (p.paused || stats.paused) notes.push("paused");
  if (p.held) {
    const place = p.held.offset < 0 ? "" : ` at ${p.held.offset}`;
    notes.push(`held${place} for ${duration((now - Date.parse(p.held.since)) / 1000)}: ${p.held.reason}`);
  }
  const error = p.held?.last_error ?? p.last_error;
  if (error) notes.push(error);
  return notes.join(" · ");
}

// drawWindow gives the offsets from the commit to the last one dispatched most of the bar. What waits beyond is not to scale.
function drawWindow(row, p) {
  const end = p.unfinished.reduce((highest, range) => Math.max(highest, range.last + 1), p.dispatched);
  const length = end - p.committed;
  const waiting = Math.max(p.lag - length, 0);
  const piece = (kind, from, to, title) => {
    const made = element("i", "");
    made.className = kind;
    made.title = title;
    made.style.left = `${(100 * (from - p.committed)) / length}%`;
    made.style.width = `${(100 * (to - from)) / length}%`;
    return made;
  };
  const pieces = [];
  if (end > p.dispatched) pieces.push(piece("waiting", p.dispatched, end, "some of these wait for their keys"));
  if (p.dispatched > p.committed) pieces.push(piece("finished", p.committed, p.dispatched, "finished, and not committed yet"));
  for (const range of p.unfinished) {
    const holds = range.failed || (p.held && range.first <= p.held.offset);
    const title = `${range.first} to ${range.last}: ${count(range.messages)} messages, for ${duration(range.age_seconds)}`;
    pieces.push(piece(holds ? "held" : "running", range.first, range.last + 1, title));
  }
  const drawn = row.querySelector(".window");
  drawn.replaceChildren(...pieces);
  drawn.style.flexGrow = length > 0 ? 4 : 0;
  row.querySelector(".bar > .waiting").style.flexGrow = waiting > 0 ? 1 : 0;
  row.querySelector(".bar > .waiting").title = `${count(waiting)} in no batch yet`;
}

let rows = new Map(); // by the partition's name

function drawRow(p) {
  const row = rows.get(nameOf(p)) ?? byId("row").content.firstElementChild.cloneNode(true);
  const cells = {
    name: nameOf(p), worker: String(p.worker), offset: p.committed < 0 ? "?" : String(p.committed),
    pending: count(p.pending), lag: count(p.lag), age: duration(p.lag_seconds), note: p.note,
  };
  for (const [cell, text] of Object.entries(cells)) setText(row.querySelector(`.${cell}`), text);
  drawWindow(row, p);
  return row;
}

function drawPartitions(partitions) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const matching = partitions.filter((p) => `${nameOf(p)} ${p.note}`.toLowerCase().includes(wanted));
  const crowded = matching.length > mostRows;
  const rank = (p) => (p.held ? 0 : p.note ? 1 : 2);
  matching.sort((a, b) => rank(a) - rank(b) || (crowded ? b.lag_seconds - a.lag_seconds : 0));
  rows = new Map(matching.slice(0, mostRows).map((p) => [nameOf(p), drawRow(p)]));

  const list = byId("partitions");
  const inOrder = [...rows.values()];
  if (inOrder.length !== list.children.length || inOrder.some((row, i) => row !== list.children[i])) list.replaceChildren(...inOrder);
  let more = "";
  if (crowded) more = `${count(matching.length - mostRows)} more. The filter finds them.`;
  if (matching.length === 0) more = partitions.length > 0 ? "No partition matches." : "This process has no partition.";
  setText(byId("more"), more);
}

function drawSummary(stats, partitions) {
  document.title = [stats.group, stats.name].filter(Boolean).join(" · ");
  setText(byId("title"), document.title);
  const totals = {
    Partitions: partitions.length, Held: stats.held?.length ?? 0, Pending: sum(partitions, "pending"), Lag: sum(partitions, "lag"),
    Settled: stats.totals.messages, Retries: stats.totals.retries, "Given up on": stats.totals.failed, Rebalances: stats.totals.rebalances,
  };
  byId("totals").replaceChildren(...Object.entries(totals).map(([name, n]) => element("div", "", element("dt", name), element("dd", count(n)))));
  byId("workers").replaceChildren(...stats.workers.map((w) => element("li", [
    `Worker ${w.id} is ${w.state}`, `generation ${w.generation}`, `${w.running} running`, `${w.window_used} of ${w.window} in the window`,
    `${(w.buffered_bytes / 2 ** 20).toFixed(1)} MiB`, w.last_error,
  ].filter(Boolean).join(" · "))));
}

let latest = [];

async function update() {
  const get = (name) => fetch(name, { signal: AbortSignal.timeout(10 * period) });
  const [response, health] = await Promise.all([get("stats"), get("healthz")]);
  if (!response.ok) throw new Error(`status ${response.status}`);
  const stats = await response.json();
  const now = Date.parse(response.headers.get("Date")) || Date.now(); // the browser's clock may be off
  latest = partitionsOf(stats).map((p) => ({ ...p, note: noteOf(p, stats, now) }));
  drawSummary(stats, latest);
  drawPartitions(latest);
  const causes = await health.text();
  showHealth(health.ok, health.ok ? "Healthy" : causes);
}

function showHealth(good, text) {
  byId("health").classList.toggle("bad", !good);
  setText(byId("health"), text);
}

async function keepUpdating() {
  try {
    await update();
    document.body.classList.remove("stale");
  } catch (error) {
    document.body.classList.add("stale");
    showHealth(false, `The consumer does not answer (${error.message}). This is its last state.`);
  }
  setTimeout(keepUpdating, period);
}

byId("filter").addEventListener("input", () => drawPartitions(latest));
keepUpdating();
