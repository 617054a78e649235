/* The page's CSS and JavaScript, which the preprocessor turns into strings. It reads them as C
 * tokens, so strings take double quotes and no line may start with '#'. */
#include "report/page.h"

#define VERBATIM(...) #__VA_ARGS__

// clang-format off
const char page_style[] = VERBATIM(
:root {
    color-scheme: light dark;
    --paper: #fff; --ink: #1b1f24; --soft: #57606a; --rule: #dde1e6; --tint: #eef4fc;
    --moekit: #0b62c4; --optimal: #1b1f24; --lfu: #c25a00; --lru: #00866b;
    --shade0: #fff; --shade1: #fdf3c4; --shade2: #d5ebb2; --shade3: #8fd0ba;
    --shade4: #45aec2; --shade5: #2379b5; --shade6: #24419a; --shade7: #0b1a4f;
}
@media screen and (prefers-color-scheme: dark) {
    :root {
        --paper: #12151a; --ink: #e6e9ed; --soft: #9ea7b3; --rule: #2d333c; --tint: #1a2636;
        --moekit: #62aaff; --optimal: #e6e9ed; --lfu: #f5a04a; --lru: #3cc9a7;
        --shade0: #12151a; --shade1: #222a52; --shade2: #26457a; --shade3: #24698f;
        --shade4: #2b969b; --shade5: #62c48f; --shade6: #bfe375; --shade7: #fff6b8;
    }
}

body {
    max-width: 56rem; margin: 0 auto; padding: 1.5rem 1rem 3rem;
    background: var(--paper); color: var(--ink); font: 1rem/1.5 system-ui, sans-serif;
}
h1 { margin: 0; font-size: 1.6rem; line-height: 1.25; overflow-wrap: anywhere; }
h2 { margin: 2.2rem 0 0.6rem; font-size: 1.15rem; }
p { margin: 0.5rem 0; }
code { white-space: nowrap; }
summary { margin: 0.6rem 0; color: var(--moekit); cursor: pointer; }
.note { color: var(--soft); font-size: 0.875rem; }

.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.3rem 0.6rem; border-bottom: 1px solid var(--rule); text-align: right; }
thead th { color: var(--soft); font-size: 0.875em; font-weight: 500; vertical-align: bottom; }
thead th[colspan] { text-align: center; }
tbody, small { white-space: nowrap; }
small { display: block; color: var(--soft); font-weight: 400; }
details table { font-size: 0.875rem; }
.asked { background: var(--tint); }

figure { margin: 0; padding: 32px 20px 46px 42px; }
figure svg { overflow: visible; }
figure > svg { display: block; width: 100%; }
text { fill: var(--soft); font-size: 12px; }
.title { fill: var(--ink); font-weight: 600; }
.x { text-anchor: middle; }
.y { text-anchor: end; dominant-baseline: central; }
.grid, .frame { fill: none; stroke: var(--rule); shape-rendering: crispEdges; }

.chart { height: 320px; }
.legend, .scale { display: flex; margin: 0; padding: 0; list-style: none; font-size: 0.875rem; }
.legend { flex-wrap: wrap; gap: 0 0.7rem; }
.legend svg { margin-right: 0.35rem; }
.moekit { color: var(--moekit); }
.optimal { color: var(--optimal); }
.lfu { color: var(--lfu); }
.lru { color: var(--lru); }
.line {
    fill: none; stroke: currentColor; stroke-width: 1.75; stroke-linejoin: round;
    vector-effect: non-scaling-stroke;
}
.line.moekit { stroke-width: 3; }
.line.optimal { stroke-width: 1.25; }
.line.lfu { stroke-dasharray: 7 4; }
.line.lru { stroke-dasharray: 2 3; stroke-width: 2.25; }
circle { fill: currentColor; stroke: var(--paper); }
.marker { stroke: var(--soft); }
.card { fill: var(--paper); stroke: var(--soft); }
.reading > rect { fill: transparent; }
.reading > g { display: none; pointer-events: none; }
.reading:hover > g { display: inline; }

label { margin: 0 1rem 0 0.2rem; font-size: 0.875rem; }
input[id=by-id]:checked ~ .by-load, input[id=by-load]:checked ~ .by-id { display: none; }
p[id=cell] { min-height: 1.5em; font-size: 0.875rem; }
.cells { fill: none; shape-rendering: crispEdges; }
.cursor { stroke: var(--lfu); stroke-width: 2; vector-effect: non-scaling-stroke; }
.scale { max-width: 28rem; margin-top: 0.5rem; color: var(--soft); }
.scale li { flex: 1; min-width: 0; }
.scale li:first-child { flex: 1.4; margin-right: 0.6rem; }
.scale svg { display: block; width: 100%; height: 12px; stroke-width: 12; }
.scale li:first-child svg { outline: 1px solid var(--rule); outline-offset: -1px; }
.shade0 { stroke: var(--shade0); }
.shade1 { stroke: var(--shade1); }
.shade2 { stroke: var(--shade2); }
.shade3 { stroke: var(--shade3); }
.shade4 { stroke: var(--shade4); }
.shade5 { stroke: var(--shade5); }
.shade6 { stroke: var(--shade6); }
.shade7 { stroke: var(--shade7); }

@media (max-width: 36rem) {
    table, details table { font-size: 0.8rem; }
    th, td { padding: 0.3rem 0.2rem; }
    .minor { display: none; }
    .chart { height: 250px; }
    p[id=cell] { min-height: 3em; }
}
@media print {
    body { padding: 0 0.5rem; font-size: 0.875rem; }
    section, tr { break-inside: avoid; }
    input, label, p[id=cell], details:not([open]), .cursor { display: none; }
}
);

/* Names the cell under the pointer. A layer's data is its index, its tokens and then its picks. */
const char heat_map_script[] = VERBATIM(
const layers = JSON.parse(document.getElementById("layers").textContent);
const readout = document.getElementById("cell");
const count = number => number.toLocaleString("en");
readout.textContent = "Point at a cell for its count.";

function showCell(event) {
    const map = event.currentTarget;
    const box = map.getBoundingClientRect();
    const grid = map.querySelector(".cells").viewBox.baseVal;
    const x = Math.floor((event.clientX - box.left) / box.width * grid.width);
    const y = Math.floor((event.clientY - box.top) / box.height * grid.height);
    const [index, tokens, ...picks] = layers[y] || [];
    const ids = [...picks.keys()];
    if (map.closest(".by-load")) ids.sort((a, b) => picks[b] - picks[a]);
    if (!(x in ids)) return;
    for (const [name, value] of Object.entries({x, y, width: 1, height: 1}))
        map.querySelector(".cursor").setAttribute(name, value);
    const share = (100 * picks[ids[x]] / Math.max(1, tokens)).toFixed(1);
    readout.textContent = "Layer " + index + ", expert " + ids[x] + ": picked by " +
        count(picks[ids[x]]) + " of " + count(tokens) + " tokens (" + share + "%)";
}

for (const map of document.querySelectorAll(".map")) map.onpointermove = map.onclick = showCell;
);
// clang-format on
