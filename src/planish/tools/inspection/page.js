"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];

function sortBy(heading) {
  const isNumber = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const falling = before ? before === "ascending" : isNumber && heading.cellIndex > 0;
  const order = (a, b) =>
    isNumber ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent);
  const cells = all("tbody tr").map((row) => row.cells[heading.cellIndex]);
  for (const cell of cells.sort((a, b) => (falling ? order(b, a) : order(a, b)))) {
    cell.closest("tbody").append(cell.parentElement);
  }
  for (const other of all("th")) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", falling ? "descending" : "ascending");
}

// Scrolls the element's own pane, and leaves the page where it is.
function reveal(element) {
  const pane = element.closest(".pane");
  const [inner, outer] = [element, pane].map((each) => each.getBoundingClientRect());
  pane.scrollTop += inner.top - outer.top - outer.height / 2;
}

function choose(clicked) {
  const step = clicked.dataset.step;
  for (const old of all(".chosen")) old.classList.remove("chosen");
  for (const each of all(`[data-step="${step}"], [data-ends~="${step}"]`)) {
    each.classList.add("chosen");
    if (each !== clicked && each.matches(".box, tr")) reveal(each);
  }
  const row = document.querySelector("tr.chosen");
  const title = document.createElement("h3");
  const parts = [row.cells[1], row.querySelector(".result"), row.cells[2]];
  title.textContent = [step, ...parts.map((cell) => cell.textContent)].join(" · ");
  document.getElementById("chosen").replaceChildren(title, row.querySelector("ul").cloneNode(true));
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
  else if (target.closest("[data-step]")) choose(target.closest("[data-step]"));
});
