// An agent that records by SQL, in the transaction that stores its own decision.

import pg from "pg";
import { chooseCall, order } from "./model.js";

const database = new pg.Client(process.env.ONCEBOX_DATABASE_URL);
await database.connect();
await database.query("CREATE TABLE IF NOT EXISTS triaged_orders (id text PRIMARY KEY, effect_id bigint)");

async function handle(event: typeof order, { crashes = false } = {}) {
  const call = chooseCall(event.text); // The model thinks before the transaction begins.
  const payload = { ...call.arguments, customer_id: event.customerId };
  await database.query("BEGIN");
  try {
    const { rows } = await database.query("SELECT id, outcome, differs FROM oncebox.record($1, $2, $3)", [
      call.name,
      event.id,
      JSON.stringify(payload),
    ]);
    const { id, outcome, differs } = rows[0];
    if (outcome === "conflict") throw new Error(`it was recorded before with another ${differs}`);
    if (outcome === "created") await database.query("INSERT INTO triaged_orders VALUES ($1, $2)", [event.id, id]);
    if (crashes) throw new Error("the agent crashed");
    await database.query("COMMIT");
    return `${outcome}: effect ${id}`;
  } catch (error) {
    await database.query("ROLLBACK");
    return `rolled back: ${(error as Error).message}`;
  }
}

const event = { ...order, id: "ORD-2042" };
console.log(await handle(event, { crashes: true }));
console.log(await handle(event));
console.log(await handle(event));
await database.end();
