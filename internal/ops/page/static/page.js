// Keeps the page fresh, and turns a place on a plot into a step. The server draws everything.
"use strict";

const zoneCookie = `pgslots_zone=${Intl.DateTimeFormat().resolvedOptions().timeZone}`;
const zoneIsNew = !document.cookie.split("; ").includes(zoneCookie);
document.cookie = `${zoneCookie}; SameSite=Strict; Max-Age=31536000`;

// Replaces the elements of one part. It says whether the monitor answered with it.
async function refresh(part) {
  // Not location itself, since fetch refuses an address that has a password in it.
  const address = new URL(location.pathname + location.search, location.origin);
  address.searchParams.set("part", part);
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(part === "live" ? 4000 : 15000) });
    if (!response.ok) return false;
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const element of [...fresh.body.children]) {
      const current = document.getElementById(element.id);
      if (!isInUse(current) && !current.isEqualNode(element)) current.replaceWith(element);
    }
    return true;
  } catch {
    return false;
  }
}

// Someone is copying a statement, or moving through the links by keyboard.
function isInUse(element) {
  const selection = getSelection();
  const inUse = (!selection.isCollapsed && element.contains(selection.anchorNode)) || element.querySelector("a:focus-visible") !== null;
  if (inUse) element.classList.add("stale");
  return inUse;
}

// Runs a step again and again while the page is visible, and at once when it becomes so.
function repeat(milliseconds, atOnce, step) {
  let timer;
  const turn = async () => {
    if (!document.hidden) await step();
    clearTimeout(timer);
    timer = setTimeout(turn, milliseconds);
  };
  timer = setTimeout(turn, atOnce ? 0 : milliseconds);
  document.addEventListener("visibilitychange", turn);
}

repeat(1500, zoneIsNew, async () => {
  const answered = await refresh("live");
  document.getElementById("lost").hidden = answered;
  document.body.classList.toggle("lost", !answered);
});
repeat(document.getElementById("past").dataset.range === "hour" ? 5000 : 60000, zoneIsNew, async () => {
  if (!(await refresh("past"))) document.getElementById("past").classList.add("stale");
});

// The step under the pointer. A step is narrower than a finger, so a click goes to the longest wait within reach.
function pointAt(event, plot, byWait) {
  const box = plot.getBoundingClientRect();
  const left = plot.getScreenCTM().e;
  const distance = (point) => Math.abs(left + point.x * box.width - event.clientX);
  const near = JSON.parse(plot.closest(".record").dataset.points).filter((point) => distance(point) < 10);
  return near.sort((a, b) => (byWait && b.waitMs - a.waitMs) || distance(a) - distance(b))[0];
}

document.addEventListener("pointermove", (event) => {
  const plot = event.target.closest(".plot");
  const point = plot && pointAt(event, plot, false);
  for (const record of document.querySelectorAll(".record")) {
    const pointed = Boolean(point) && record.contains(plot);
    record.classList.toggle("pointed", pointed);
    record.querySelector("output").textContent = pointed ? `${point.time}: ${point.text}` : "";
    for (const cursor of pointed ? record.querySelectorAll(".cursor") : []) {
      for (const end of ["x1", "x2"]) cursor.setAttribute(end, `${point.x * 100}%`);
    }
  }
});

document.addEventListener("click", (event) => {
  const plot = event.target.closest(".plot");
  const point = plot && pointAt(event, plot, true);
  if (point) location.assign(`${plot.closest(".record").dataset.link}&peak=${point.peak}#waits`);
});

document.querySelector("select").addEventListener("change", (event) => event.target.form.submit());
