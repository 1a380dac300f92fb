
pool.end = async () => {};
pool.options.max = 1;
const lines = require("readline").createInterface({ input: process.stdin })[Symbol.asyncIterator]();

(async () => {
  while (!(await lines.next()).done) {
    await withSlot("acme", async (client) => {
      // Work that hides its error must not look stored either.
      const hidden = await client.query("INSERT INTO visits DEFAULT VALUES").then(() => false, () => true);
      if (hidden) return;
      console.log("holding");
      await lines.next();
    }).then(() => console.log("stored"), (error) => console.log("failed:", error.message));
  }
  process.exit();
})();
