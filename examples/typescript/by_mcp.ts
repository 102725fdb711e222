// An agent that records through MCP. It needs a token, and no access to the database.

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { chooseCall, order } from "./model.js";

const url = new URL("/mcp", process.env.ONCEBOX_URL ?? "http://127.0.0.1:8477");

async function handle(event: typeof order) {
  // The key and the customer come from the event, and are in no tool's schema.
  const headers = {
    Authorization: `Bearer ${process.env.ONCEBOX_TOKEN}`,
    "Idempotency-Key": event.id,
    "X-Oncebox-Bound": JSON.stringify({ customer_id: event.customerId }),
    "X-Agent-Execution": crypto.randomUUID(),
  };
  const client = new Client({ name: "order-agent", version: "1.0.0" });
  await client.connect(new StreamableHTTPClientTransport(url, { requestInit: { headers } }));
  try {
    const result = await client.callTool(chooseCall(event.text));
    return result.structuredContent as { outcome?: string; message: string };
  } finally {
    await client.close();
  }
}

// The webhook arrives twice.
for (const event of [order, order]) {
  const { outcome, message } = await handle(event);
  console.log(`${outcome}: ${message}`);
}
