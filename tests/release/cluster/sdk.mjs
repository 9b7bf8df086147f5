// Usage: node sdk.mjs
// E2B's npm clients, against the cluster. Each line of stdin is [NAME, ARGUMENT...], and is answered
// with {"value"} or {"error"}. Sandboxes stay open from one line to the next.
import assert from 'node:assert/strict'
import dns from 'node:dns'
import { createRequire } from 'node:module'
import { createInterface } from 'node:readline'
import { patient, until } from '../../clients/e2b_support.mjs'

const require = createRequire(new URL('../../clients/', import.meta.url))
const { Sandbox } = require('@e2b/code-interpreter')
const Old = require('e2b-old').Sandbox

const proxy = new URL(process.env.E2B_API_URL)
assert.match(proxy.hostname, /^192\.0\.2\.\d+$/, "E2B_API_URL must be on the test's own network")

// Stands in for a wildcard record: every name leads to the proxy.
const lookup = dns.lookup
dns.lookup = (name, ...rest) => lookup(proxy.hostname, ...rest)

const byHeader = { ...patient, sandboxUrl: proxy.origin }
const boxes = {}
const waiting = {}

async function fetched(url, options) {
  const response = await fetch(url, options)
  return [response.status, await response.text()]
}

async function outcome(promise) {
  return promise.then((value) => ({ value }), ({ name, message }) => ({ name, message }))
}

const scenarios = {
  async create(template, metadata) {
    const box = await Sandbox.create(template, { ...byHeader, metadata })
    boxes[box.sandboxId] = box
    return box.sandboxId
  },

  async sh(id, script) {
    return (await boxes[id].commands.run(script, patient)).stdout
  },

  async use(id) {
    const box = await Sandbox.connect(id, byHeader)
    assert.equal((await box.getInfo()).sandboxId, id)
    await box.setTimeout(1_800_000)
    await box.files.write('/tmp/id', id)
    assert.equal(await box.files.read('/tmp/id'), id)
    await box.runCode('number = 6', patient)
    assert.equal((await box.runCode('number * 7', patient)).text, '42')

    // The command cannot end until its first output has come through.
    let heard = ''
    const onStdout = (text) => { heard += text }
    const command = await box.commands.run('echo first; read word; echo $word', {
      ...patient, background: true, stdin: true, onStdout })
    await until(() => heard === 'first\n')
    await box.commands.sendStdin(command.pid, 'second\n')
    assert.equal((await command.wait()).stdout, 'first\nsecond\n')
  },

  // With `named`, the SDK has no E2B_SANDBOX_URL, and makes up a host name for the sandbox.
  async signed_urls(id, named) {
    const box = await Sandbox.connect(id, named ? patient : byHeader)
    const content = `${id} `.repeat(50_000)
    const body = new FormData()
    body.append('file', new Blob([content]), 'ignored')
    const upload = await box.uploadUrl('/tmp/a b+c')
    assert.equal((await fetched(upload, { method: 'POST', body }))[0], 200)
    const download = await box.downloadUrl('/tmp/a b+c', { useSignatureExpiration: 3600 })
    assert.deepEqual(await fetched(download), [200, content])
    assert.equal((await fetched(download.replace('%2Ftmp', '%2Fetc')))[0], 401)
    assert.equal((await fetched(upload))[0], 401)
    assert.equal((await box.commands.run('rm /tmp/a*c; echo gone', patient)).stdout, 'gone\n')
    return download
  },

  async other_port(id) {
    const box = await Sandbox.connect(id, patient)
    return fetched(`https://${box.getHost(3000)}/health`)
  },

  async old_sdk(id) {
    const box = await Old.connect(id, byHeader)
    await box.files.write('/tmp/old', id)
    return [await box.isRunning(), await box.files.read('/tmp/old')]
  },

  async list(options) {
    const pages = []
    for (const paginator = Sandbox.list(options); paginator.hasNext;) {
      pages.push((await paginator.nextItems()).map(({ sandboxId }) => sandboxId))
    }
    return pages
  },

  async begin_waiting(id) {
    const command = await boxes[id].commands.run('sleep 3600', { ...patient, background: true })
    waiting[id] = outcome(command.wait())
  },

  end_waiting: (id) => waiting[id],

  async try_everything(id) {
    const box = boxes[id]
    return {
      run: await outcome(box.commands.run('true')),
      list: await outcome(box.files.list('/')),
      read: await outcome(box.files.read('/tmp/id')),
      cell: await outcome(box.runCode('1')),
      connect: await outcome(Sandbox.connect(id, byHeader)),
      running: await outcome(box.isRunning()),
      kill: await outcome(box.kill()),
    }
  },

  kill: (id) => boxes[id].kill(),
}

for await (const line of createInterface({ input: process.stdin })) {
  const [name, ...args] = JSON.parse(line)
  try {
    console.log(JSON.stringify({ value: (await scenarios[name](...args)) ?? null }))
  } catch (error) {
    console.log(JSON.stringify({ error: `${error.stack ?? error}\n${error.cause ?? ''}` }))
  }
}
process.exit(0)
