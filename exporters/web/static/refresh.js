// Keeps the regions marked data-live current, without moving the reader's scroll, focus or selection.
"use strict";

const REFRESH_MS = 5000;
const pause = document.getElementById("pause");
const offline = document.getElementById("offline");

function isPaused() {
  return pause.getAttribute("aria-pressed") === "true";
}

function landmarksInView() {
  return [...document.querySelectorAll("main [id]")]
    .map((element) => ({ id: element.id, top: element.getBoundingClientRect().top }))
    .filter(({ top }) => top >= 0 && top < innerHeight);
}

// Gives a function that finds the focused element's counterpart once its region is replaced.
function focusFinder(region) {
  const focused = document.activeElement;
  if (!region.contains(focused)) return () => null;
  const scope = focused.closest("[id]").id;
  const href = focused.getAttribute("href");
  return () => {
    const holder = document.getElementById(scope);
    if (!holder || href === null) return holder;
    return [...holder.querySelectorAll("a")].find((link) => link.getAttribute("href") === href);
  };
}

function replace(region, fresh) {
  const findFocus = focusFinder(region);
  const sideways = [...region.querySelectorAll(".scroll")].map((box) => [box.id, box.scrollLeft]);
  region.replaceChildren(...fresh.childNodes);
  for (const [id, left] of sideways) document.getElementById(id)?.scrollTo(left, 0);
  findFocus()?.focus({ preventScroll: true });
}

function show(page) {
  const landmarks = scrollY > 0 ? landmarksInView() : [];
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (fresh && fresh.innerHTML !== region.innerHTML) replace(region, fresh);
  }
  document.title = page.title;
  const kept = landmarks.find(({ id }) => document.getElementById(id));
  if (kept) scrollBy(0, document.getElementById(kept.id).getBoundingClientRect().top - kept.top);
}

async function refresh() {
  try {
    if (document.hidden || isPaused()) return;
    const response = await fetch(location.origin + location.pathname + location.search, {
      signal: AbortSignal.timeout(4 * REFRESH_MS),
    });
    offline.hidden = response.status < 500;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok && getSelection().isCollapsed) show(page);
  } catch {
    offline.hidden = false;
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

pause.hidden = false;
pause.addEventListener("click", () => pause.setAttribute("aria-pressed", String(!isPaused())));
setTimeout(refresh, REFRESH_MS);
