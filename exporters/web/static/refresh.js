// Keeps the regions marked data-live current, without moving the reader's scroll, focus or selection.
"use strict";

const REFRESH_MS = 5000;
const pause = document.getElementById("pause");
const offline = document.getElementById("offline");
const cameBack = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
let shownAt = madeAt();

// After Back the page may be an old copy, so its age goes by its own time. The daemon's clock may
// differ from ours, by as much as it did on the last page that was fetched.
function madeAt() {
  const stated = Date.parse(document.querySelector("#updated time").dateTime);
  if (!cameBack) sessionStorage.setItem("clockOffset", Date.now() - stated);
  return stated + Number(sessionStorage.getItem("clockOffset"));
}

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
    if (holder && focused.matches("summary")) return holder.querySelector("summary");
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

// The options change with the jobs, but not while the reader may be choosing one.
function showOptions(page) {
  for (const select of document.querySelectorAll("[data-live-options]")) {
    const fresh = page.getElementById(select.id);
    if (!fresh || fresh.innerHTML === select.innerHTML) continue;
    const known = new Set([...select.options].map((option) => option.value));
    if (select === document.activeElement) {
      select.append(...[...fresh.options].filter((option) => !known.has(option.value)));
      continue;
    }
    const chosen = select.selectedOptions[0];
    select.replaceChildren(...fresh.childNodes);
    if (![...select.options].some((option) => option.value === chosen.value)) select.append(chosen);
    select.value = chosen.value;
  }
}

function show(page) {
  const landmarks = scrollY > 0 ? landmarksInView() : [];
  for (const { id } of document.querySelectorAll("details[open]")) page.getElementById(id)?.setAttribute("open", "");
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (fresh && fresh.innerHTML !== region.innerHTML) replace(region, fresh);
  }
  showOptions(page);
  document.title = page.title;
  shownAt = Date.now();
  const kept = landmarks.find(({ id }) => document.getElementById(id));
  if (kept) scrollBy(0, document.getElementById(kept.id).getBoundingClientRect().top - kept.top);
  document.dispatchEvent(new Event("refreshed"));
}

function age() {
  const seconds = Math.round((Date.now() - shownAt) / 1000);
  if (seconds < 120) return `${seconds} seconds`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} minutes` : `${Math.round(seconds / 3600)} hours`;
}

// Says why the page is not current, or with no reason, takes that back.
function announce(reason, tone = "") {
  offline.hidden = !reason;
  offline.className = `offline ${tone}`;
  offline.textContent = reason ? `${reason} What you see is ${age()} old.` : "";
}

function refusal(status) {
  if (status === 401 || status === 403) return "Your credentials were refused. Reload the page to sign in again.";
  if (status === 404) return "The daemon no longer has this page.";
  return status >= 500 ? `The daemon is not answering (status ${status}).` : `The refresh was refused (status ${status}).`;
}

async function refresh() {
  if (isPaused()) return announce("Paused.", "stale");
  try {
    const response = await fetch(location.origin + location.pathname + location.search, {
      cache: "no-cache", // after Back, a browser would answer with its old copy
      signal: AbortSignal.timeout(2 * REFRESH_MS),
    });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (document.getElementById("problem")) return response.ok ? location.reload() : announce();
    if (!response.ok) return announce(refusal(response.status), "failed");
    // A proxy that wants a new login can answer with a page of its own.
    if (!page.getElementById("updated")) return announce("Something else answered. Reload the page.", "failed");
    if (!getSelection().isCollapsed) return announce("Paused while text is selected.", "stale");
    if (isPaused()) return;
    show(page);
    announce();
  } catch {
    announce("The daemon is not answering.", "failed");
  }
}

let timer;
let refreshing = false;

async function refreshNow() {
  if (refreshing) return;
  clearTimeout(timer);
  refreshing = true;
  if (!document.hidden) await refresh();
  refreshing = false;
  timer = setTimeout(refreshNow, REFRESH_MS);
}

pause.hidden = false;
pause.addEventListener("click", () => {
  pause.setAttribute("aria-pressed", String(!isPaused()));
  refreshNow();
});
document.addEventListener("visibilitychange", refreshNow);
// After Back, a browser restores what was typed last, which is not what this page is filtered by.
addEventListener("pageshow", (event) => event.persisted && document.querySelector("form")?.reset());
timer = setTimeout(refreshNow, cameBack ? 0 : REFRESH_MS);
