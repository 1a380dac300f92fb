
prisma.$disconnect = async () => {};
const lines = require("readline").createInterface({ input: process.stdin })[Symbol.asyncIterator]();

(async () => {
  while (!(await lines.next()).done) {
    await withSlot("acme", async (tx) => {
      await tx.$executeRawUnsafe("INSERT INTO visits DEFAULT VALUES");
      console.log("holding");
      await lines.next();
    }).then(() => console.log("stored"), (error) => console.log("failed:", error.message.replaceAll("\n", " ")));
  }
  process.exit();
})();
