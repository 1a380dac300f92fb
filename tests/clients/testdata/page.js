// Drives the monitor's page in Chromium and Firefox, each in a time zone of its own. It prints a step's name when the test must
// change something, and then waits for the pages to show it. Arguments: the monitor's link, a name that would be markup if it
// were not escaped, and a folder for screenshots.
const assert = require("node:assert/strict");
const puppeteer = require("puppeteer-core");

const [link, name, folder] = process.argv.slice(2);
const [address, password] = link.split("?password=");
const patience = 180_000;
const desk = { width: 1200, height: 900 };
const problems = [];

const setups = [
  {
    browser: "chrome", executablePath: process.env.CHROMIUM, zone: "Asia/Tokyo",
    // Chromium cannot use its sandbox as root.
    args: ["--disable-gpu", "--disable-quic", "--disable-component-update", ...(process.getuid?.() === 0 ? ["--no-sandbox"] : [])],
  },
  {
    browser: "firefox", executablePath: process.env.FIREFOX, zone: "America/Lima",
    extraPrefsFirefox: { "dom.ipc.processPrelaunch.enabled": false, "layout.css.prefers-color-scheme.content-override": 0, "dom.max_script_run_time": 0 },
  },
];

// The page may be reloading, so it is asked afresh each time, and an error means "not yet".
async function until(page, what, condition, ...args) {
  for (const deadline = Date.now() + patience; !(await page.evaluate(condition, ...args).catch(() => false)); ) {
    assert.ok(Date.now() < deadline, `${page.setup.browser} never showed ${what}`);
    await new Promise((resolve) => setTimeout(resolve, 200));
  }
}
const sees = (page, selector, text) => until(page, `${text} in ${selector}`, (selector, text) =>
  document.readyState === "complete" && [...document.querySelectorAll(selector)].some((found) => !found.hidden && found.textContent.includes(text)), selector, text);
const texts = (page, selector) => page.evaluate((selector) => [...document.querySelectorAll(selector)].map((found) => found.textContent), selector);
const shoot = (page, file) => folder && page.screenshot({ path: `${folder}/${page.setup.browser}-${file}.png`, fullPage: true });

async function open(browser, setup) {
  const page = Object.assign((await browser.pages())[0], { setup });
  page.setDefaultTimeout(patience);
  page.on("pageerror", (error) => problems.push(error.message));
  page.on("dialog", (dialog) => problems.push(`a script ran: ${dialog.message()}`) && dialog.dismiss());
  page.on("console", (message) => /Content.Security.Policy/.test(message.text()) && problems.push(message.text()));
  page.on("request", (request) => {
    if (!request.url().startsWith(address) && !request.url().startsWith("data:")) problems.push(`fetched ${request.url()}`);
    const sent = JSON.stringify([request.url(), request.headers()]);
    if (!request.url().endsWith(link) && !request.url().startsWith("data:") && sent.includes(password)) problems.push(`sent the password to ${request.url()}`);
  });
  // As from a chat or a web terminal, which is another site.
  await page.goto(`data:text/html,<a href="${link}">link</a>`);
  await page.evaluate(() => void setTimeout(() => document.querySelector("a").click()));
  // The page reloads once to tell its zone. If that is slow, a refresh can show the zone in the page that is about to go.
  await until(page, "its reload", () => performance.getEntriesByType("navigation")[0].type === "reload");
  await sees(page, "#clock", setup.zone);
  await sees(page, "#queues", "pgslots limit ROLE");
  assert.deepEqual(await page.evaluate(() => [location.href, document.referrer]), [address, ""]);
  await shoot(page, "empty");
  return page;
}

async function readsTheQueue(page) {
  await sees(page, "#queues tbody", name);
  await sees(page, "#choice option", name);
  await sees(page, "#tickets .keys", `${name.slice(0, 25)}...#`);
  await sees(page, "#tickets code", name);
  await sees(page, "#tickets", "waits #1");

  // A choice by keyboard outlasts the next refresh, and goes nowhere by itself.
  await page.evaluate(() => document.getElementById("choice").focus());
  await page.keyboard.press("ArrowDown");
  await until(page, "a choice", (name) => document.getElementById("choice").value === name, name);
  await until(page, "a refresh", (before) => document.getElementById("clock").textContent !== before, (await texts(page, "#clock"))[0]);
  assert.deepEqual(await page.evaluate(() => [location.href, document.activeElement.value]), [address, name]);
}

async function clicksTheLowerPeak(page) {
  await page.goto(`${address}?range=day`);
  await sees(page, ".record h3", name);
  await sees(page, "#events", name);
  // In one go, since a notice could move the plot.
  await page.evaluate(() => void setTimeout(() => {
    const plot = document.querySelector(".longest .plot");
    const grid = plot.querySelector(".grid").getBoundingClientRect();
    const lower = JSON.parse(plot.closest(".record").dataset.points).find((point) => point.text.endsWith("longest wait 1m"));
    plot.dispatchEvent(new MouseEvent("click", { bubbles: true, clientX: grid.x + grid.width * lower.x + 1 }));
  }));
  await sees(page, "#waits .holders", `SELECT 'the runaway ${name}'`);
  assert.match((await texts(page, "#waits")).join(), /behind 60001.*"ended" means/s);
  assert.match((await texts(page, ".longest .time")).join(" "), /^((00|06|12|18):00 ?){4,5}$/);
  assert.deepEqual(await texts(page, "main img, main script"), []);
}

// One reader types a time as the page has printed it, and passes the address on.
async function passesOnAMoment(from, to) {
  const [printed] = await texts(from, ".waiters td");
  await from.evaluate((printed) => Object.assign(document.querySelector("[name=at]"), { value: printed }).focus(), printed);
  await from.keyboard.press("Enter");
  await until(from, "a fixed address", () => location.search.includes("from="));
  await sees(from, "#waits", "behind 60001");
  await to.goto(await from.evaluate(() => location.href));
  await sees(to, "#waits", "behind 60001");
  assert.notEqual((await texts(to, ".waiters td"))[0], printed);
}

async function fitsAPhone(page) {
  await page.goto(`${address}?range=day`);
  await sees(page, "#totals", "select ?, ?");
  await shoot(page, "desk");
  await page.setViewport({ width: 360, height: 740 });
  await until(page, "whole statements on a phone", () => document.documentElement.scrollWidth <= 360 &&
    [...document.querySelectorAll("td code")].every((code) => code.scrollWidth <= code.clientWidth) &&
    document.querySelector("#tickets code").innerText.includes("',\n  'a second line"));
  await shoot(page, "phone");
  await page.setViewport(desk);
  const brightness = await page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]));
  assert.ok(page.setup.browser === "firefox" ? brightness < 50 : brightness > 200);
}

async function check(pages) {
  const each = async (step) => {
    for (const page of pages) await step(page);
  };
  console.log("fill");
  await each(readsTheQueue);
  await each(clicksTheLowerPeak);
  await passesOnAMoment(...pages);
  await each(fitsAPhone);

  await pages[0].evaluate(() => getSelection().selectAllChildren(document.querySelector("#queues td")));
  await pages[1].evaluate(() => document.querySelector("#queues a").focus());
  console.log("close the database");
  await each(async (page) => {
    await sees(page, "[role=alert]", "The database is away");
    await sees(page, "#tickets.stale", "waits #1");
    assert.ok(await page.evaluate(() => [...document.querySelectorAll("#past, .card")].every((part) => getComputedStyle(part).opacity === "1")));
    await shoot(page, "away");
  });
  await sees(pages[0], "#queues.held", name);
  await until(pages[1], "the focus in fresh data", () => document.activeElement.matches("#queues.stale a"));
  console.log("open the database");
  await each((page) => until(page, "fresh data", () => !document.querySelector("#notices .alarm")));
  console.log("stop the monitor");
  await each((page) => sees(page, "#lost", "open the new link"));
  assert.deepEqual(problems, []);
}

(async () => {
  const browsers = [];
  try {
    const pages = [];
    for (const setup of setups) {
      browsers.push(await puppeteer.launch({ ...setup, env: { ...process.env, TZ: setup.zone }, defaultViewport: desk, timeout: patience, protocolTimeout: patience }));
      pages.push(await open(browsers.at(-1), setup));
    }
    await check(pages);
  } finally {
    await Promise.all(browsers.map((browser) => browser.close()));
  }
})().catch((error) => {
  console.error(error);
  process.exitCode = 1;
});
