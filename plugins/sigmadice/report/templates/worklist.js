"use strict";
// Only one page of rows is laid out at a time, and the previews of hidden rows are never decoded.
const PAGE_SIZE = 50;
const SHOW_MORE_ROW_COUNT = 200;
const table = document.getElementById("cases");
const searchInput = document.getElementById("search");
const flaggedOnlyCheckbox = document.getElementById("flagged-only");
const showMoreButton = document.getElementById("show-more");
const rowCountLabel = document.getElementById("row-count");
const previewDialog = document.getElementById("preview-dialog");
const rankedRows = [...table.tBodies[0].rows];
const searchTextByRow = new Map(rankedRows.map((row) => [row, getSearchText(row)]));
const textCollator = new Intl.Collator("en", { numeric: true });
let sortedRows = rankedRows;
let rowLimit = PAGE_SIZE;

function getSearchText(row) {
  const cells = [...row.querySelectorAll(".name, .status")];
  return cells.map((cell) => cell.textContent).join(" ").toLowerCase();
}

function showMatchingRows(newRowLimit) {
  rowLimit = newRowLimit;
  const query = searchInput.value.trim().toLowerCase();
  let matchCount = 0;
  for (const row of sortedRows) {
    const matchesStatus = !flaggedOnlyCheckbox.checked || row.dataset.status === "review";
    const isMatch = matchesStatus && searchTextByRow.get(row).includes(query);
    if (isMatch) matchCount += 1;
    row.hidden = !isMatch || matchCount > rowLimit;
  }
  showMoreButton.hidden = matchCount <= rowLimit;
  rowCountLabel.textContent = `Showing ${Math.min(matchCount, rowLimit)} of ${matchCount}`;
}

function getSortKey(row, header) {
  const cell = row.cells[header.cellIndex];
  if (header.dataset.type === "text") return cell.textContent;
  const value = Number(cell.dataset.value);
  if (!Number.isNaN(value)) return value;
  // A missing value sorts with the worst values.
  return header.dataset.missing === "high" ? Number.MAX_VALUE : -Number.MAX_VALUE;
}

function sortRows(header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const compareKeys = header.dataset.type === "text" ? textCollator.compare : (left, right) => left - right;
  sortedRows = rankedRows
    .map((row) => ({ row, key: getSortKey(row, header) }))
    .sort((left, right) => direction * compareKeys(left.key, right.key))
    .map(({ row }) => row);
  table.tBodies[0].append(...sortedRows);
  showMatchingRows(PAGE_SIZE);
}

function openPreviewDialog(previewButton) {
  const caseName = previewButton.closest("tr").querySelector("strong").textContent;
  previewDialog.querySelector("strong").textContent = caseName;
  previewDialog.querySelector("img")?.remove();
  previewDialog.append(previewButton.firstElementChild.cloneNode());
  previewDialog.showModal();
}

table.addEventListener("click", ({ target }) => {
  const header = target.closest("th[data-type]");
  const previewButton = target.closest(".preview");
  if (header) sortRows(header);
  if (previewButton) openPreviewDialog(previewButton);
});
previewDialog.addEventListener("click", () => previewDialog.close());
searchInput.addEventListener("input", () => showMatchingRows(PAGE_SIZE));
flaggedOnlyCheckbox.addEventListener("change", () => showMatchingRows(PAGE_SIZE));
showMoreButton.addEventListener("click", () => showMatchingRows(rowLimit + SHOW_MORE_ROW_COUNT));
showMatchingRows(PAGE_SIZE);
