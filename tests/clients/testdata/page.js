// Drives the monitor's page in Chromium. It prints "step NAME" when the test must change something, and then waits for the
// page to show it. Arguments: the monitor's link, a name that would be markup if it were not escaped, and a folder for
// screenshots.
const assert = require("node:assert/strict");
const { chromium } = require("playwright-core");

const [link, name, folder] = process.argv.slice(2);
const [address, password] = link.split("?password=");

async function check(browser) {
  const page = await browser.newPage({ viewport: { width: 1200, height: 900 }, timezoneId: "Asia/Tokyo" });
  const problems = [];
  page.on("pageerror", (error) => problems.push(error.message));
  page.on("dialog", (dialog) => problems.push(`a script ran: ${dialog.message()}`) && dialog.dismiss());
  page.on("console", (message) => message.text().includes("Content Security Policy") && problems.push(message.text()));
  page.on("request", (request) => request.url().startsWith(address) || problems.push(`fetched ${request.url()}`));
  page.on("request", async (request) => {
    const sent = JSON.stringify([request.url(), await request.allHeaders().catch(() => request.headers())]);
    if (request.url() !== link && sent.includes(password)) problems.push(`sent the password to ${request.url()}`);
  });
  const sees = (selector, text) => page.locator(selector, { hasText: text }).first().waitFor();
  const shoot = (file) => folder && page.screenshot({ path: `${folder}/${file}.png`, fullPage: true });

  assert.equal((await page.goto(address)).status(), 401);
  // As from a chat or a web terminal, which is another site.
  await page.goto(`data:text/html,<a href="${link}">link</a>`);
  await page.click("a");
  await page.waitForURL(address);
  assert.equal(await page.evaluate(() => document.referrer), "");
  await sees("#queues", "pgslots limit ROLE");
  await sees("#clock", "Asia/Tokyo");
  await shoot("empty");

  console.log("step fill");
  await sees("#queues tbody", name);
  await sees("#tickets .keys", name.slice(0, 20));
  await sees("#tickets code", name);
  await sees("#tickets", "waits #1");
  await page.getByRole("link", { name: "day", exact: true }).click();
  await sees(".record h3", name);

  // The test recorded a peak six hours ago. A click need not hit it exactly.
  const plot = await page.locator(".longest .area").locator("../../*[@class='grid'][1]").boundingBox();
  await page.mouse.move(plot.x + plot.width * 0.75 + 4, plot.y - 30);
  await sees(".record output", "40 waiting, longest wait 1m30s");
  await page.mouse.down();
  await page.mouse.up();
  await sees("#waits .holders", `SELECT 'the runaway ${name}'`);
  await sees("#waits .waiters", "behind 4711");
  assert.deepEqual(await page.locator(".longest .value").allTextContents(), ["0s", "30s", "1m", "1m30s"]);
  assert.match((await page.locator(".longest .time").allTextContents()).join(" "), /^((00|06|12|18):00 ?){4,5}$/);
  assert.equal(await page.locator("main img, main script").count(), 0);
  await shoot("light");

  const brightness = () => page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]));
  assert.ok((await brightness()) > 200);
  await page.emulateMedia({ colorScheme: "dark" });
  assert.ok((await brightness()) < 50);
  await page.setViewportSize({ width: 360, height: 740 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  await shoot("phone");
  await page.setViewportSize({ width: 1200, height: 900 });

  console.log("step close the database");
  await sees("#queues [role=alert]", "The database is away");
  await sees("#tickets", "waits #1");
  await shoot("away");
  console.log("step open the database");
  await page.locator("#queues [role=alert]").waitFor({ state: "detached" });
  console.log("step stop the monitor");
  await sees("#lost", "open the new link");
  assert.deepEqual(problems, []);
}

(async () => {
  const browser = await chromium.launch({
    executablePath: process.env.CHROMIUM,
    // Chromium cannot use its sandbox as root.
    chromiumSandbox: process.getuid?.() !== 0,
    args: ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
  });
  try {
    await check(browser);
  } finally {
    await browser.close();
  }
})().catch((error) => {
  console.error(error);
  process.exitCode = 1;
});
