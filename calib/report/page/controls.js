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

// Only names, ops and kernels are searched: a reason may name a form that the layer does not have.
function searchedText(row) {
  return (row.dataset.form ? [row.querySelector("th span"), ...[...row.cells].slice(2, 5)] : [...row.cells]).map((part) => part.textContent);
}

for (const search of document.querySelectorAll(".search")) {
  search.addEventListener("input", () => {
    const rows = [...document.getElementById(search.dataset.table).tBodies[0].rows];
    const [wanted, form] = [search.querySelector("input").value.toLowerCase(), search.querySelector("select")?.value];
    for (const row of rows) {
      row.hidden = Boolean(form && row.dataset.form !== form) || !searchedText(row).some((text) => text.toLowerCase().includes(wanted));
    }
    search.querySelector("output").value = wanted || form ? `${rows.filter((row) => !row.hidden).length} of ${rows.length}` : "";
  });
}

for (const button of document.querySelectorAll("[data-tensor]")) {
  button.closest("tr").addEventListener("click", () => showTensor(Number(button.dataset.tensor)));
}

for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", async () => {
    const flags = button.previousElementSibling;
    getSelection().selectAllChildren(flags);
    try {
      await navigator.clipboard.writeText(flags.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected";
    }
  });
}
