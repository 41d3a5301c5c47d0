"use strict";
// Every string in `data` comes from a model. It reaches the document only as a text node or a title.
const data = JSON.parse(document.getElementById("data").textContent);

const FIRST_ROWS = 24; // The tree opens its costliest modules until it has about so many rows.
const MOST_ROWS = 1500;
const TILE_LEVELS = 10;
const TILE_HEADER = 19;
const HUES = [212, 152, 32, 272, 348, 184, 58, 308, 104, 12];

const state = {
  root: null,
  zoom: null,
  selected: null,
  metric: 0, // The column that is drawn.
  sort: 0, // The column that orders siblings, or null for the model's order.
  descending: true,
  query: "",
  rows: [],
};
const hues = new Map();
const bodies = new Map();

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function button(className, action, ...children) {
  const made = element("button", className, ...children);
  made.addEventListener("click", action);
  return made;
}

// ---- Numbers

function scaled(value, base, units) {
  let power = 0;
  while (value >= base ** (power + 1) && power < units.length - 1) power++;
  return (power ? (value / base ** power).toFixed(1) : value) + units[power];
}

const FORMATS = {
  bytes: (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]),
  count: (value) => scaled(value, 1000, ["", "K", "M", "G", "T"]),
  ratio: (value) => value.toExponential(1),
  seconds(value) {
    if (value >= 1) return `${value.toFixed(2)} s`;
    return value >= 1e-4 ? `${(value * 1e3).toFixed(2)} ms` : `${(value * 1e6).toFixed(1)} µs`;
  },
};

function format(module, column) {
  const value = module.values[column];
  if (value === null) return "–";
  if (typeof value === "string") return value; // Infinity or NaN.
  return value ? FORMATS[data.columns[column].unit](value) : "";
}

// An infinite error counts as one of 100%.
function amount(module, column) {
  const value = module.values[column];
  return typeof value === "string" ? 1 : (value ?? 0);
}

// ---- The modules

// An area is never less than its children's together, which tied weights and ratios would make it.
function prepare(module, parent) {
  const prefix = `${parent?.path}.`;
  module.parent = parent;
  module.level = parent ? parent.level + 1 : 0;
  module.name = (parent && module.path.startsWith(prefix) ? module.path.slice(prefix.length) : module.path) || "(root)";
  module.searched = `${module.path} ${module.class_name}`.toLowerCase();
  module.children.forEach((child) => prepare(child, module));
  module.areas = data.columns.map((_, column) =>
    Math.max(amount(module, column), module.children.reduce((sum, child) => sum + child.areas[column], 0)),
  );
}

const area = (module) => module.areas[state.metric];
const lineage = (module) => (module ? [...lineage(module.parent), module] : []);
const kind = (module) => module.class_name + (module.count > 1 ? ` ×${module.count}` : "");

function openCostliest(root) {
  root.open = true;
  const closed = [...root.children];
  for (let rows = 1 + closed.length; closed.length; ) {
    const next = closed.sort((a, b) => area(a) - area(b)).pop();
    if (next.children.length && rows + next.children.length <= FIRST_ROWS) {
      next.open = true;
      rows += next.children.length;
      closed.push(...next.children);
    }
  }
}

// Where the picture is of one module inside another, and so on, zoom in to the first that has parts.
function firstFork(module) {
  return module.children.length === 1 && module.children[0].children.length ? firstFork(module.children[0]) : module;
}

function useTree(root) {
  if (!root.areas) {
    prepare(root, null);
    openCostliest(root);
  }
  state.root = state.selected = root;
  state.zoom = firstFork(root);
  draw();
}

function select(module) {
  state.selected = module;
  state.zoom = module.children.length ? module : (module.parent ?? module);
  lineage(module.parent).forEach((parent) => (parent.open = true));
  draw();
}

// ---- The tree

function sortedChildren(module) {
  if (state.sort === null) return module.children;
  const sign = state.descending ? -1 : 1;
  return [...module.children].sort((a, b) => sign * (amount(a, state.sort) - amount(b, state.sort)));
}

// A search shows the outermost matches, and the modules above them.
function visibleRows(module, isInsideMatch) {
  const matches = isInsideMatch || module.searched.includes(state.query);
  if (matches && !module.open) return [module];
  const below = sortedChildren(module).flatMap((child) => visibleRows(child, matches));
  return matches || below.length ? [module, ...below] : [];
}

function rowOf(module, isOpen) {
  const twisty = element("span", "twisty");
  const name = element("td", "", twisty, module.name, " ", element("span", "faint", kind(module)));
  name.style.setProperty("--level", module.level);
  name.title = `${module.path} ${kind(module)}`;
  const cells = data.columns.map((_, column) => element("td", "number", format(module, column)));
  const share = amount(module, state.metric) / (amount(state.root, state.metric) || 1);
  cells[state.metric].classList.add("drawn");
  cells[state.metric].style.setProperty("--share", `${100 * share}%`);
  const row = element("tr", "", name, ...cells);
  row.tabIndex = -1;
  row.setAttribute("aria-level", module.level + 1);
  row.setAttribute("aria-selected", module === state.selected);
  if (module.children.length) row.setAttribute("aria-expanded", isOpen);
  row.addEventListener("click", (event) => {
    module.open = event.target === twisty ? !isOpen : true;
    select(module);
    focusSelected();
  });
  return row;
}

function drawTree() {
  const found = visibleRows(state.root, false);
  state.rows = found.slice(0, MOST_ROWS);
  const rows = state.rows.map((module, at) => rowOf(module, found[at + 1]?.parent === module));
  const stop = rows[state.rows.indexOf(state.selected)] ?? rows[0];
  if (stop) stop.tabIndex = 0;
  byId("tree").tBodies[0].replaceChildren(...rows);
  const more = found.length - rows.length;
  byId("remark").textContent = more ? `${more} more rows: narrow the search, or fold repeats.` : "";
  if (!found.length) byId("remark").textContent = "No module matches.";
  [...byId("tree").tHead.rows[0].cells].slice(1).forEach((heading, column) => {
    const order = state.descending ? "descending" : "ascending";
    heading.setAttribute("aria-sort", column === state.sort ? order : "none");
    heading.className = column === state.metric ? "number drawn" : "number";
  });
}

function focusSelected() {
  byId("tree").querySelector('tr[tabindex="0"]')?.focus();
}

function onTreeKey(event) {
  const at = event.target.sectionRowIndex;
  const module = state.rows[at];
  const isOpen = state.rows[at + 1]?.parent === module;
  const setOpen = (open) => Object.assign(module, { open });
  const moves = {
    ArrowDown: () => state.rows[at + 1],
    ArrowUp: () => state.rows[at - 1],
    Home: () => state.rows[0],
    End: () => state.rows.at(-1),
    ArrowRight: () => (isOpen ? state.rows[at + 1] : setOpen(true)),
    ArrowLeft: () => (isOpen ? setOpen(false) : module.parent),
    Enter: () => setOpen(!isOpen),
  };
  if (!Object.hasOwn(moves, event.key)) return;
  event.preventDefault();
  select(moves[event.key]() ?? module);
  focusSelected();
}

function sortBy(column) {
  state.descending = column !== state.sort || !state.descending;
  state.sort = column;
  drawTree();
}

// ---- The picture: a squarified treemap

// Cut the box into one for each module, in strips along its shorter side whose tiles are near squares.
function squarify(modules, total, box) {
  let { x, y, width, height } = box;
  const scale = (width * height) / total;
  const sizes = modules.map((module) => area(module) * scale);
  const boxes = [];
  for (let start = 0; start < sizes.length; ) {
    const side = Math.min(width, height);
    const worst = (end, sum) => Math.max((side ** 2 * sizes[start]) / sum ** 2, sum ** 2 / (side ** 2 * sizes[end - 1]));
    let end = start + 1;
    let sum = sizes[start];
    while (end < sizes.length && worst(end + 1, sum + sizes[end]) <= worst(end, sum)) sum += sizes[end++];
    const thickness = sum / side;
    const isColumn = width >= height;
    for (let offset = 0; start < end; start++) {
      const length = sizes[start] / thickness;
      boxes.push(isColumn ? { x, y: y + offset, width: thickness, height: length } : { x: x + offset, y, width: length, height: thickness });
      offset += length;
    }
    if (isColumn) [x, width] = [x + thickness, width - thickness];
    else [y, height] = [y + thickness, height - thickness];
  }
  return boxes;
}

// Modules of one class have one colour.
function hueOf(module) {
  const key = module.class_name || module.name.replace(/[\d,-]+/g, "");
  if (!hues.has(key)) hues.set(key, HUES[hues.size % HUES.length]);
  return hues.get(key);
}

function tilesOf(parent, box, depth) {
  const modules = parent.children.filter(area).sort((a, b) => area(b) - area(a));
  return squarify(modules, area(parent), box).flatMap((inner, at) => {
    if (!(inner.width >= 3 && inner.height >= 3)) return [];
    const module = modules[at];
    const room = { x: inner.x + 3, y: inner.y + TILE_HEADER, width: inner.width - 6, height: inner.height - TILE_HEADER - 3 };
    const hasRoom = depth + 1 < TILE_LEVELS && room.width > 50 && room.height > 30;
    const inside = hasRoom ? tilesOf(module, room, depth + 1) : [];
    return [tileOf(module, inner, depth, inside.length > 0), ...inside];
  });
}

function tileOf(module, box, depth, isFrame) {
  const figure = format(module, state.metric);
  const lines = isFrame ? [`${module.name} · ${figure}`] : [module.name, figure];
  const shown = box.width > 34 ? lines.slice(0, Math.floor(box.height / TILE_HEADER)) : [];
  const tile = button("tile", () => zoomTo(module), ...shown.map((line) => element("span", "", line)));
  tile.title = `${module.path} ${kind(module)}: ${figure}`;
  tile.tabIndex = depth ? -1 : 0;
  Object.assign(tile.style, { left: `${box.x}px`, top: `${box.y}px`, width: `${box.width}px`, height: `${box.height}px` });
  tile.style.setProperty("--hue", hueOf(module));
  tile.style.setProperty("--depth", Math.min(depth, 3));
  return tile;
}

function drawPicture() {
  const map = byId("map");
  const tiles = tilesOf(state.zoom, { x: 0, y: 0, width: map.clientWidth, height: map.clientHeight }, 0);
  map.replaceChildren(...(tiles.length ? tiles : [element("p", "faint", "No module inside this one has any.")]));
  byId("crumbs").replaceChildren(...lineage(state.zoom).map((module) => button("", () => zoomTo(module), module.name)));
}

function zoomTo(module) {
  select(module);
  byId("crumbs").lastChild.focus({ preventScroll: true });
}

function drawDetails() {
  const module = state.selected;
  const figures = data.columns.map((column, at) => `${column.label} ${format(module, at) || 0}`).join(" · ");
  const heading = element("p", "", element("b", "", module.path || "(root)"), " ", element("span", "faint", kind(module)));
  const lines = [figures, ...module.details].map((line) => element("p", "", line));
  const names = [...bodies.keys()].filter((name) => name.replace(/_\d+$/, "") === module.class_name);
  const links = names.map((name) => element("p", "", button("link", () => showBody(name), `Show the body of ${name}`)));
  byId("details").replaceChildren(heading, ...lines, ...links);
}

function draw() {
  drawTree();
  drawPicture();
  drawDetails();
}

// ---- Tables and functions

function tableSection(table) {
  const firstNumber = table.headings.length - table.numbers;
  const row = (tag, cells) => element("tr", "", ...cells.map((text, at) => element(tag, at >= firstNumber ? "number" : "", text)));
  const made = element("table", "", row("th", table.headings));
  table.rows.forEach((cells) => made.append(row("td", cells)));
  const section = element("details", "", element("summary", "", table.title), made);
  section.open = table.rows.length <= MOST_ROWS;
  return section;
}

function functionSection([name, text]) {
  const section = element("details", "", element("summary", "", `Function ${name}`), element("pre", "", text));
  bodies.set(name, section);
  return section;
}

function showBody(name) {
  const section = bodies.get(name);
  section.open = true;
  section.firstChild.focus();
  section.scrollIntoView();
}

// ---- Start

function listen() {
  byId("search").addEventListener("input", (event) => {
    state.query = event.target.value.trim().toLowerCase();
    drawTree();
  });
  byId("search").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    event.preventDefault();
    select(state.rows.find((module) => module.searched.includes(state.query)) ?? state.selected);
    focusSelected();
  });
  byId("metric").addEventListener("change", (event) => {
    state.metric = state.sort = event.target.selectedIndex;
    state.descending = true;
    draw();
  });
  byId("fold").addEventListener("change", (event) => useTree(event.target.checked ? data.folded : data.tree));
  byId("tree").tBodies[0].addEventListener("keydown", onTreeKey);
  byId("picture").addEventListener("keydown", (event) => {
    if (event.key === "Escape") zoomTo(state.zoom.parent ?? state.zoom);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
  window.addEventListener("resize", drawPicture);
}

function start() {
  document.title = `${data.title}: onnxpass ${data.command}`;
  byId("command").textContent = `onnxpass ${data.command}`;
  byId("title").textContent = data.title;
  byId("facts").append(...data.facts.flatMap(([label, text]) => [element("dt", "", label), element("dd", "", text)]));
  byId("metric").append(...data.columns.map((column) => element("option", "", column.label)));
  byId("tree").tHead.rows[0].append(
    element("th", "", button("", () => sortBy(null), "Module")),
    ...data.columns.map((column, at) => element("th", "", button("", () => sortBy(at), column.label))),
  );
  byId("extras").append(...data.tables.map(tableSection), ...data.functions.map(functionSection));
  const isEmpty = !data.tree.children.length && !data.tree.details.length;
  byId("controls").hidden = byId("panes").hidden = isEmpty;
  listen();
  useTree(byId("fold").checked ? data.folded : data.tree);
}

start();
