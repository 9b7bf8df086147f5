// Drives an official TypeScript client for tests/e2e/mcp_clients.py.
// Usage: mcp.mjs 1|2 COMMAND [ARG...], or mcp.mjs 1|2 URL KEY. Version 2 needs no handshake.
// Each line of input is {key, method, params}, or {abort: key}.
// Each line of output is {key} with one of "result", "error" and "progress".
import { createInterface } from "node:readline";

const timeout = 300_000;
const say = (message) => console.log(JSON.stringify(message));
const [version, target, ...args] = process.argv.slice(2);
const isOld = version === "1";
const modules = isOld
  ? ["sdk/client/index.js", "sdk/client/stdio.js", "sdk/client/streamableHttp.js"]
  : ["client", "client/stdio"];
const { Client, StdioClientTransport, StreamableHTTPClientTransport } = Object.assign(
  {},
  ...(await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)))),
);

const transport = target.startsWith("http://")
  ? new StreamableHTTPClientTransport(new URL(target), {
      requestInit: { headers: { Authorization: `Bearer ${args[0]}` } },
    })
  : new StdioClientTransport({ command: target, args, env: process.env });
const client = new Client(
  { name: "mayfly-tests", version: "1" },
  isOld ? {} : { versionNegotiation: { mode: { pin: "2026-07-28" } } },
);
const aborts = new Map();

await client.connect(transport, { timeout });

const methods = {
  hello: async () => ({ ...client.getServerVersion(), ...client.getServerCapabilities() }),
  ping: (_, options) => client.ping(options),
  list: (params, options) => client.listTools(params, options),
  call: (params, options) =>
    isOld ? client.callTool(params, undefined, options) : client.callTool(params, options),
};

for await (const line of createInterface({ input: process.stdin })) {
  const { key, method, params, abort } = JSON.parse(line);
  if (abort !== undefined) {
    aborts.get(abort).abort("the test gave up");
    continue;
  }
  aborts.set(key, new AbortController());
  const onprogress = (progress) => say({ key, progress });
  methods[method](params, { timeout, onprogress, signal: aborts.get(key).signal }).then(
    (result) => say({ key, result }),
    ({ code, message }) => say({ key, error: { code, message } }),
  );
}
if (transport.sessionId) await transport.terminateSession();
await client.close();
