"use strict";

function sortRows(table, heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const words = new Intl.Collator("en", { numeric: true });
  const rows = [...table.tBodies[0].rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (a.dataset.value === undefined) return sign * words.compare(a.textContent, b.textContent);
    const [x, y] = [a, b].map((cell) => parseFloat(cell.dataset.value));
    // A missing figure goes last in either direction.
    return Number.isNaN(x) || Number.isNaN(y) ? Number.isNaN(x) - Number.isNaN(y) : sign * (x - y);
  });
  table.tBodies[0].append(...rows);
}

for (const table of document.querySelectorAll(".sortable")) {
  for (const heading of table.tHead.rows[0].cells) heading.addEventListener("click", () => sortRows(table, heading));
}

// On a phone each row is a block, in which a figure needs its heading beside it.
for (const table of document.querySelectorAll("table")) {
  const labels = [...table.tHead.rows[0].cells].map((heading) => (heading.querySelector("button") ?? heading).textContent);
  for (const row of table.tBodies[0].rows) labels.forEach((label, index) => (row.cells[index].dataset.label = label));
}

// A layer's reason is not searched: it may name a form that the layer does not have.
function searchedText(row) {
  const parts = row.dataset.form ? row.querySelectorAll("th span, td:is([data-label=Op], [data-label=Form], [data-label=Kernel])") : row.cells;
  return [...parts].map((part) => part.textContent);
}

function filterRows(search) {
  const rows = [...document.getElementById(search.dataset.table).tBodies[0].rows];
  const [typed, form] = [search.querySelector("input").value, search.querySelector("select")?.value];
  for (const row of rows) {
    row.hidden = Boolean(form && row.dataset.form !== form) || !searchedText(row).some((text) => text.toLowerCase().includes(typed.toLowerCase()));
  }
  const [hidden, filter] = [rows.filter((row) => row.hidden).length, [typed && `“${typed}”`, form && `the form ${form}`].filter(Boolean)];
  search.nextElementSibling.value = filter.length ? `The filter on ${filter.join(" and ")} hides ${hidden} of ${rows.length} rows.` : "";
}

function fillBlank(label) {
  const [path, command] = [label.querySelector("input").value.trim(), label.previousElementSibling];
  const quoted = /^[\w@%+=:,./-]+$/.test(path) ? path : `'${path.replaceAll("'", `'"'"'`)}'`;
  command.querySelector("var").textContent = path ? quoted : label.textContent.trim();
  command.querySelector(".copy").disabled = !path;
}

for (const [selector, follow] of [[".search", filterRows], [".blank", fillBlank]]) {
  for (const control of document.querySelectorAll(selector)) {
    control.addEventListener("input", () => follow(control));
    // After Back, a browser puts what was typed into the fields again, just after this event and with none of its own.
    addEventListener("pageshow", () => setTimeout(follow, 0, control));
  }
}

for (const button of document.querySelectorAll("[data-axis]")) {
  button.addEventListener("click", () => {
    tradeAxis = button.dataset.axis;
    drawTrades(document.getElementById("trade-chart"));
  });
}

let openedForPrint = [];
addEventListener("beforeprint", () => {
  openedForPrint = [...openedForPrint, ...document.querySelectorAll("details:not([open])")];
  for (const section of openedForPrint) section.open = true;
});
addEventListener("afterprint", () => {
  for (const section of openedForPrint.splice(0)) section.open = false;
});

for (const button of document.querySelectorAll("[data-tensor]")) {
  button.closest("tr").addEventListener("click", () => showTensor(Number(button.dataset.tensor)));
}

const COPIED_MS = 2000;
let copyTimer;

function resetCopyButtons() {
  for (const button of document.querySelectorAll(".copy")) button.textContent = "Copy";
}

for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", async () => {
    const flags = button.previousElementSibling;
    getSelection().selectAllChildren(flags);
    const word = await navigator.clipboard?.writeText(flags.textContent).then(() => "Copied", () => null);
    resetCopyButtons();
    button.textContent = word ?? "Selected";
    clearTimeout(copyTimer);
    copyTimer = setTimeout(resetCopyButtons, COPIED_MS);
  });
}
