// Plays a plan with the official TypeScript client, and prints all that it saw as JSON.
import { readFileSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { servers, mode } = JSON.parse(readFileSync(process.argv[2], "utf8"));
const METHODS = {
  "tools/list": "listTools",
  "prompts/list": "listPrompts",
  "resources/list": "listResources",
  "resources/read": "readResource",
  "prompts/get": "getPrompt",
  "completion/complete": "complete",
};

async function step(client, method, params) {
  if (method === "write") return writeFileSync(params.path, params.text);
  if (method === "listen") {
    if (client.getNegotiatedProtocolVersion() >= "2026") await client.listen({ toolsListChanged: true });
    return null;
  }
  if (method === "cancel") {
    const stop = new AbortController();
    await client.callTool(params, { signal: stop.signal, onprogress: () => stop.abort("stop") }).catch(() => {});
    return sleep(500);
  }
  if (method !== "tools/call") return client[METHODS[method]](params);
  const progress = [];
  const result = await client.callTool(params, { onprogress: (each) => progress.push(each) });
  return [result, progress.filter((each) => each.total === 3).slice(0, 2)];
}

async function play({ url, headers, command, env, steps, root }) {
  const transport = url
    ? new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } })
    : new StdioClientTransport({ command: command[0], args: command.slice(1), env });
  const capabilities = { sampling: {}, elicitation: {}, roots: {} };
  const client = new Client({ name: "test", version: "1" }, { capabilities, versionNegotiation: { mode } });
  const answers = {
    "sampling/createMessage": { role: "assistant", content: { type: "text", text: "matt" }, model: "m" },
    "elicitation/create": { action: "accept", content: { name: "red" } },
    "roots/list": { roots: [{ uri: root, name: "files" }] },
  };
  for (const [method, answer] of Object.entries(answers)) client.setRequestHandler(method, () => answer);
  const [replies, told] = [[], new Set()];
  client.fallbackNotificationHandler = async ({ method, params }) => told.add(params?.data ?? method);
  await client.connect(transport);
  for (const [method, params] of steps) {
    replies.push(await step(client, method, params).catch(({ code, message }) => ({ code, message })));
  }
  const said = [client.getNegotiatedProtocolVersion(), client.getInstructions(), client.getServerCapabilities()];
  await client.close();
  return { said, replies, told: [...told].sort() };
}

const seen = {};
for (const [name, server] of Object.entries(servers)) seen[name] = await play(server);
process.stdout.write(JSON.stringify(seen));
