// Names the cell under the pointer. A layer's data is its index, its tokens and then its picks.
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
    const picked = picks[ids[x]];
    const percent = (100 * picked / Math.max(1, tokens)).toFixed(1);
    readout.textContent = `Layer ${index}, expert ${ids[x]}: ` +
        `picked by ${count(picked)} of ${count(tokens)} tokens (${percent}%)`;
}

for (const map of document.querySelectorAll(".map")) map.onpointermove = map.onclick = showCell;
