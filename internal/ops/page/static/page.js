// Keeps the page fresh, and turns a place on a plot into a step. The server draws everything.
"use strict";

const zoneCookie = `pgslots_zone=${Intl.DateTimeFormat().resolvedOptions().timeZone}`;
const knowsZone = () => document.cookie.split("; ").includes(zoneCookie);
if (!knowsZone()) {
  document.cookie = `${zoneCookie}; SameSite=Lax; Max-Age=31536000`;
  if (knowsZone()) location.reload();
}

// Replaces the elements of one part. It says whether the monitor answered with it.
async function refresh(part) {
  // Not location itself, since fetch refuses an address that has a password in it.
  const address = new URL(location.pathname + location.search, location.origin);
  address.searchParams.set("part", part);
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(part === "live" ? 4000 : 15000) });
    if (!response.ok) return false;
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const element of [...fresh.body.children]) replace(document.getElementById(element.id), element);
    return true;
  } catch {
    return false;
  }
}

// Keeps the reader's focus and choice. While someone is copying from a part, it stays and says so, but a notice never waits.
function replace(current, fresh) {
  const selection = getSelection();
  const isHeld = !["notices", "clock", "choice"].includes(current.id) && !selection.isCollapsed && selection.containsNode(current, true);
  if (isHeld) current.classList.add("held");
  if (isHeld || current.isEqualNode(fresh)) return;
  const focused = current.contains(document.activeElement) ? document.activeElement : null;
  const links = [...current.querySelectorAll("a")];
  if (current.id === "choice") fresh.value = current.value;
  current.replaceWith(fresh);
  if (focused) {
    const successors = [...fresh.querySelectorAll("a")];
    const samePlace = successors[Math.min(links.indexOf(focused), successors.length - 1)];
    const sameLink = [samePlace, ...successors].find((link) => link?.href === focused.href);
    (sameLink ?? samePlace ?? fresh).focus({ preventScroll: true });
  }
}

// Runs a step again and again while the page is visible, and at once when it becomes so.
function repeat(milliseconds, step) {
  let timer;
  const turn = async () => {
    if (!document.hidden) await step();
    clearTimeout(timer);
    timer = setTimeout(turn, milliseconds);
  };
  timer = setTimeout(turn, milliseconds);
  document.addEventListener("visibilitychange", turn);
}

repeat(1500, async () => {
  const answered = await refresh("live");
  document.getElementById("lost").hidden = answered;
  document.body.classList.toggle("lost", !answered);
});
repeat(document.getElementById("past").dataset.range === "hour" ? 5000 : 60000, async () => {
  if (!(await refresh("past"))) document.getElementById("past").classList.add("stale");
});

// The step under the pointer. A step is narrower than a finger, so it is the nearest within reach in which something happened.
function pointAt(event, plot) {
  const box = plot.getBoundingClientRect();
  const left = plot.getScreenCTM().e;
  const distance = (point) => Math.abs(left + point.x * box.width - event.clientX);
  const near = JSON.parse(plot.closest(".record").dataset.points).filter((point) => distance(point) < 10);
  return near.sort((a, b) => b.notable - a.notable || distance(a) - distance(b))[0];
}

document.addEventListener("pointermove", (event) => {
  const plot = event.target.closest(".plot");
  const point = plot && pointAt(event, plot);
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
  const point = plot && pointAt(event, plot);
  if (point) location.assign(`${plot.closest(".record").dataset.link}&peak=${point.peak}#waits`);
});
