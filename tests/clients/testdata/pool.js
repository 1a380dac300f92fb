// Has a transaction refused while the administrator keeps the queue shut, and prints what the pool's next queries give.
const { Client } = require("pg");
const knex = require("knex")({ client: "pg", connection: {}, pool: { min: 1, max: 1 }, log: { warn() {}, error() {} } });

(async () => {
  const [port, user, password, queue] = process.argv.slice(2);
  const admin = new Client({ port, user, password });
  await admin.connect();
  const limit = (n) => admin.query("SELECT pgslots.alter_queue($1, active_limit => $2)", [queue, n]);
  await limit(5);
  await knex("widgets");
  await limit(0);
  const seen = [await knex.transaction((tx) => tx("widgets").insert({ id: 1 })).catch((error) => error.code)];
  await limit(5);
  for (let i = 0; i < 3; i++) {
    seen.push(await knex("widgets").then((rows) => rows.length, (error) => error.code ?? error.message));
  }
  console.log(seen.join(" "));
  process.exit();
})();
