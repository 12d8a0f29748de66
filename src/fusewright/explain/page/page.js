"use strict";
const root = document.documentElement;
const panel = document.querySelector("aside");
let chosen = null; // the control whose kernel is shown
let isReturning = false; // focus that comes back from the panel must not open it again

const detailsOf = (control) => document.getElementById(control.getAttribute("aria-controls"));
const controlAt = (event) => event.target.closest?.("[aria-controls]");

function mark(control, isShown) {
  const details = detailsOf(control);
  details.hidden = !isShown;
  for (const twin of document.querySelectorAll(`[aria-controls="${details.id}"]`)) {
    twin.setAttribute("aria-expanded", isShown);
  }
}

function show(control) {
  if (!chosen || !control || detailsOf(chosen) !== detailsOf(control)) panel.scrollTop = 0;
  if (chosen) mark(chosen, false);
  if (control) mark(control, true);
  chosen = control;
  root.classList.toggle("showing", control !== null);
}

function dismiss() {
  isReturning = true;
  chosen?.focus({ preventScroll: true });
  isReturning = false;
  show(null);
}

document.addEventListener("focusin", (event) => {
  // A pointer waits for its click: on a phone the panel would open under it.
  const control = controlAt(event);
  if (control && !isReturning && control.matches(":focus-visible")) show(control);
});
document.addEventListener("click", (event) => {
  const control = controlAt(event);
  if (!control) return;
  show(control);
  event.target.scrollIntoView({ block: "nearest" }); // out from under a phone's panel
});
document.addEventListener("keydown", (event) => {
  const control = controlAt(event);
  if (event.key === "Escape") dismiss();
  if (control && (event.key === "Enter" || event.key === " ")) {
    event.preventDefault();
    show(control);
    detailsOf(control).focus({ preventScroll: true });
  }
});
document.getElementById("close").addEventListener("click", dismiss);

// A drawing that is wider than its card starts at its middle.
for (const drawing of document.querySelectorAll(".drawing")) {
  drawing.scrollLeft = (drawing.scrollWidth - drawing.clientWidth) / 2;
}
// Where the panel covers nothing, it starts with the first kernel.
if (getComputedStyle(panel).position === "sticky") show(document.querySelector("[aria-controls]"));
