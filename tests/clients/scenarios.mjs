// Usage: node scenarios.mjs MODULE
// Runs MODULE's exported function for each name on stdin, and answers each with a line of JSON:
// {"value"} or {"error"}. One process serves many tests, since Node is slow to start in the lab.
import { webcrypto } from 'node:crypto'
import { register } from 'node:module'
import { createInterface } from 'node:readline'

// What Node 18 lacks.
globalThis.crypto ??= webcrypto
if (!process.features.require_module) register('./old_node.mjs', import.meta.url)

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  if (new URL(process.env[name]).hostname !== '127.0.0.1') throw new Error(`${name} must be loopback`)
}
const scenarios = await import(process.argv[2])

for await (const name of createInterface({ input: process.stdin })) {
  try {
    console.log(JSON.stringify({ value: (await scenarios[name]()) ?? null }))
  } catch (error) {
    console.log(JSON.stringify({ error: `${error}\n${error.stack}` }))
  }
}
process.exit(0)
