// Scenarios for the TypeScript client: own_typescript.mjs NAME [ARGUMENT...]. own_python.py has the
// same ones, and tests/e2e/test_own_clients.py runs both.
import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import fs from 'node:fs'
import { Readable } from 'node:stream'
import { setTimeout as sleep } from 'node:timers/promises'
import { inspect } from 'node:util'

import * as mayfly from 'mayfly'

const { deepEqual: same, ok } = assert
const BINARY = Buffer.from(Array.from({ length: 256 }, (_, i) => i))
const ODD = 'a b+c&d=%41?#é\u2028\'"$(x)'
const sh = (script) => ['sh', '-c', script]
const isExecutable = (path) => fs.statSync(path).mode & 0o100

async function raised(Kind, work) {
  try {
    await (typeof work === 'function' ? work() : work)
  } catch (error) {
    if (error instanceof Kind) return error
    throw error
  }
  assert.fail(`no ${Kind.name}`)
}

async function until(condition) {
  while (!await condition()) await sleep(50)
}

async function list(items) {
  const all = []
  for await (const item of items) all.push(item)
  return all
}

const scenarios = {
  async runs() {
    same((await mayfly.run(['python3', '-c', 'print(6 * 7)'])).stdout, '42\n')
    let result = await mayfly.run(sh('cat; printf %s "$A" >&2; exit 3'),
                                  { stdin: BINARY, env: { A: ODD } })
    same([result.ok, result.exitCode, result.stdoutBytes, result.stderr], [false, 3, BINARY, ODD])
    ok((await raised(mayfly.CommandFailed, () => result.check())).result === result)
    same((await mayfly.run(['sleep', '60'], { timeout: '50ms' })).status, 'timed_out')
    same((await mayfly.run(['echo', 'abc'], { maxOutput: 1 })).stdoutTruncated, true)
    same((await mayfly.run(['absent'])).error.code, 'command_not_found')
    assert.match((await raised(mayfly.BadRequest, mayfly.run(['true'], { timeot: 1 }))).message,
                 /timeot/)
    await raised(TypeError, mayfly.run('echo hello'))

    result = await mayfly.run(sh('mkdir out; cp -p project/run out; cat a b >out/c'), {
      collect: ['out'], files: { a: 'é', b: BINARY, project: { from: 'project' } } })
    same(result.read('out/c'), Buffer.concat([Buffer.from('é'), BINARY]))
    ok((await result.save('saved')).paths.length === 2 && isExecutable('saved/out/run'))
    same((await mayfly.run(['cat', 'run'], { files: ['project/run'] })).stdout, '#!/bin/sh\n')

    const stream = mayfly.stream(sh('printf \'\\377a\u2028b\'; echo e >&2; exit 4'))
    const outputs = await list(stream)
    same(Buffer.concat(outputs.filter((o) => o.stream === 'stdout').map((o) => o.data)),
         Buffer.from('ff61e280a862', 'hex'))
    same(outputs.filter((o) => o.stream === 'stderr').map((o) => o.text), ['e\n'])
    same(stream.result.exitCode, 4)
  },

  async sandboxes() {
    const client = new mayfly.Client()
    const box = await client.sandbox({ name: 'work', labels: { snake_case: ODD } })
    same((await client.getSandbox('work')).info.labels, { snake_case: ODD })
    await raised(mayfly.Conflict, client.sandbox({ name: 'work' }))
    await box.write(ODD, BINARY)
    await box.write('d/stream', Readable.from(Array(4000).fill(BINARY)))
    same([await box.read(ODD), (await box.exec(['cat', ODD])).stdoutBytes], [BINARY, BINARY])
    await raised(RangeError, box.write('d/stream', (async function* () {
      yield BINARY
      throw new RangeError()
    })()))
    same((await box.read('d/stream')).length, 4000 * 256)
    await raised(mayfly.NotFound, box.read('absent'))
    for (const name of ['work/logs', '..', '']) {
      await raised(mayfly.BadRequest, client.getSandbox(name))
    }
    await raised(mayfly.NotFound, client.getSandbox('work?x'))

    await box.upload('project', 'project', { exclude: ['*.pyc', '/cache/', '**/[!k]?.tmp'] })
    process.stdout.write(
      (await box.exec(sh('cd project; find . -printf \'%p %y %m %l\\n\' | sort'))).stdout)
    const saved = await box.download('./project/', 'back')
    ok(fs.readFileSync('back/large').equals(fs.readFileSync('project/large')))
    ok(isExecutable('back/run') && !fs.existsSync('back/.git'))
    same(new Set(saved.skipped.map((each) => each.reason)),
         new Set(['symbolic_link', 'empty_folder', 'git_data']))
    same(fs.readFileSync((await box.download(ODD, 'back')).paths[0]), BINARY)
    await raised(mayfly.NotFound, box.download('absent', 'back'))

    for await (const _ of box.stream(sh('echo $$ >pid; echo up; exec sleep 600'))) break
    await until(async () => !(await box.exec(sh('kill -0 $(cat pid)'))).ok)
    const run = await box.start(sh('echo up; sleep 600'))
    await until(async () => (await run.logs()).stdout === 'up\n')
    same((await raised(Error, run.wait({ signal: AbortSignal.timeout(10) }))).name, 'TimeoutError')
    await run.cancel()
    same((await run.wait()).status, 'cancelled')

    same((await box.request(3000)).status, 502)
    await box.exec(['python3', '-m', 'http.server', '-b', '127.0.0.1', '3000'], { detach: true })
    await until(async () => (await box.request(3000)).ok)
    same(await (await box.request(3000, '/project/run')).text(), '#!/bin/sh\n')
    const port = await box.port(3000)
    ok(!inspect(port).includes(port.token))
    for await (const output of box.followLogs()) if (output.text) break
    assert.match((await box.logs()).stderr, /GET \/project\/run/)
    const before = box.info.expires
    await box.extend('2h')
    ok(box.info.expires > before)
    await box[Symbol.asyncDispose]()
    same(await client.sandboxes(), [])
    await raised(mayfly.NotFound, box.exec(['true']))
    await box.kill()
  },

  async tools() {
    const client = new mayfly.Client({ policy: 'policy.json' })
    ok((await client.tools()).find((tool) => tool.name === 'pay').approval)
    const first = client.task('first')
    same((await first.call('echo', { snake_case: ODD })).output, { snake_case: ODD })
    same((await first.call('echo')).output, {})
    same((await raised(mayfly.InvalidInput, first.call('echo', []))).code, 'schema_mismatch')
    same((await raised(mayfly.ToolFailed, first.call('fail'))).result.exitCode, 1)
    const denial = async (work) => (await raised(mayfly.Denied, work)).denial
    const { kind, target, rule } = await denial(client.run(['id'], { task: 't' }))
    same([kind, target, rule], ['command', 'id', 'commands'])
    same((await denial(client.sandbox({ memory: '8G', task: 't' }))).rule, 'limits.memory')
    same((await denial(list(client.stream(['id'], { task: 't' })))).target, 'id')
    assert.match((await denial(client.createVolume('v'))).reason, /volumes/)

    const task = client.task(ODD)
    same((await task.call('pay', 5, { onApproval: async ({ input }) => input === '5' })).output, 5)
    await raised(mayfly.ApprovalDenied, task.call('pay', {}, { onApproval: () => false }))
    await raised(TypeError, task.call('pay', {}, { onApproval: () => 'no' }))
    const run = await task.startCall('pay', 6)
    same(run.state, 'awaiting_approval')
    same((await task.approvals()).map((each) => each.id), [run.id])
    same(await client.task('other').approvals(), [])
    await client.deny(run.id, 'too much')
    assert.match((await raised(mayfly.ApprovalDenied, run.wait())).message, /too much/)

    await task.call('read')
    same((await denial(task.call('pay'))).rule, 'sequences[0]')
    await raised(TypeError, task.call('pay', {}, { task: 'clean' }))
    ok((await task.auditPage({ limit: 1 })).more)
    same((await list(task.audit({ event: 'result', limit: 2 }))).map((record) => record.status),
         ['exited', 'denied', 'cancelled', 'denied', 'exited', 'denied'])
    await client.close()
  },

  async saved_state() {
    const client = new mayfly.Client()
    await client.createVolume('data', '32M')
    let box = await client.sandbox({ volumes: ['data:/data'] })
    await box.write('/data/kept', 'on the volume')
    await box.kill()
    await client.exportVolume('data', 'data.tar')
    same(execFileSync('tar', ['-xOf', 'data.tar', './kept']).toString(), 'on the volume')
    await client.createVolume('copy', '32M')
    await client.importVolume('copy', 'data.tar')
    await client.removeVolume('data')
    box = await client.sandbox()
    await box.write('a', '1')
    await box.pause()
    same(box.info.state, 'paused')
    await raised(mayfly.Conflict, box.read('a'))
    await box.resume()
    const [fork] = await box.fork()
    await fork.write('a', '2')
    same([await box.readText('a'), await fork.readText('a')], ['1', '2'])
    same((await fork.snapshot('base')).source, fork.id)
    await client.close()
    const later = new mayfly.Client()
    same([await later.sandboxes(), (await later.volumes()).map((each) => each.name)], [[], ['copy']])
    same(await (await later.sandbox({ snapshot: 'base' })).readText('a'), '2')
    same((await later.run(['cat', '/c/kept'], { volumes: ['copy:/c:ro'] })).stdout, 'on the volume')
    await later.removeSnapshot('base')
    same(await later.snapshots(), [])
    await later.close()
  },

  async egress(grant) {
    const fetch = ['curl', '-fsS', `http://${grant.split('=')[0]}/`]
    same((await new mayfly.Client({ allow: [grant] }).run(fetch)).stdout, 'hello')
    const box = await mayfly.Sandbox.create({ secret: ['TOKEN@api.test'] })
    assert.match((await box.exec(['printenv', 'TOKEN'])).stdout, /^mayfly-placeholder-/)
    ok(!(await box.exec(fetch)).ok)
    await box.allow([grant])
    same((await box.exec(fetch)).stdout, 'hello')
  },

  // Leaves a sandbox that runs, one that is paused, a snapshot and a run. Then waits for a line.
  async hold() {
    const client = new mayfly.Client()
    const box = await client.sandbox({ name: 'work' })
    await box.snapshot()
    await (await client.sandbox()).pause()
    await client.start(['sleep', '600'])
    process.once('SIGINT', async () => {
      ok((await box.exec(['true'])).ok)
      fs.writeSync(1, 'survived\n')
      process.kill(process.pid, 'SIGINT')
    })
    console.log(box.id)
    await once(process.stdin, 'data')
    process.stdin.destroy()
    ok((await client.sandboxes()).length === 2 && (await box.exec(['true'])).ok)
  },

  async cannot_start() {
    const failure = (options) => raised(mayfly.ServerError, new mayfly.Client(options).tools())
    const error = await failure({ policy: 'absent.json' })
    ok(error.code === 'bad_policy' && error.message.includes('absent.json'))
    assert.match((await failure({ serverOptions: ['--absent'] })).message, /--absent/)
    for (const options of [{ key: 'k' }, { url: 'http://127.0.0.1:1', policy: 'policy.json' },
                           { polcy: 'policy.json' }, 'http://127.0.0.1:1']) {
      assert.throws(() => new mayfly.Client(options), TypeError)
    }
    process.env.PATH = '/absent'
    assert.match((await failure({})).message, /PATH/)
  },

  // Each kind of answer is lost once.
  async unreliable() {
    const box = await mayfly.Sandbox.create()
    same((await box.exec(sh('echo once >>log; sleep 0.2; cat log'))).stdout, 'once\n')
    await raised(mayfly.ConnectionFailed, list(box.stream(sh('echo stream >>log'))))
    same(await box.readText('log'), 'once\nstream\n')
    same((await new mayfly.Client().sandboxes()).length, 1)
    await box.kill()
  },

  async secure() {
    same((await raised(mayfly.ConnectionFailed, mayfly.run(['true']))).code, 'bad_certificate')
    const client = new mayfly.Client({ ca: fs.readFileSync('cert.pem', 'utf8') })
    const first = await client.run(['sleep', '0'], { idempotencyKey: ODD })
    ok(first.ok && first.id === (await client.run(['sleep', '0'], { idempotencyKey: ODD })).id)
  },

  async interrupted() {
    const client = new mayfly.Client()
    const controller = new AbortController()
    process.once('SIGUSR1', () => controller.abort(new RangeError()))
    await raised(RangeError,
                 client.run(['sleep', '600'], { timeout: 600, signal: controller.signal }))
    await until(async () => (await list(client.audit({ event: 'result' })))[0]?.status === 'cancelled')
  },

  async interrupted_early() {
    const controller = new AbortController()
    process.once('SIGUSR1', () => controller.abort(new RangeError()))
    await raised(RangeError,
                 mayfly.run(['sleep', '600'], { timeout: 600, signal: controller.signal }))
  },

  // The first upload of the large file breaks off.
  async broken_upload() {
    const box = await mayfly.Sandbox.create()
    await box.write('project/large', 'old')
    await raised(mayfly.ConnectionFailed, box.upload('project'))
    same(await box.readText('project/large'), 'old')
    await box.kill()
  },

  async inline_policy() {
    const policy = { version: 1, extends: 'policy.json', description: ODD.repeat(9000),
                     tools: { own: { command: ['cat', '/opt/tool/run'], files: ['project/run'] } } }
    const client = new mayfly.Client({ policy })
    same((await client.call('own', {}, { task: 'inline' })).stdout, '#!/bin/sh\n')
    await raised(mayfly.Denied, client.run(['id']))
    await client.close()
    const failure = (options) => raised(mayfly.ServerError, new mayfly.Client(options).tools())
    assert.match((await failure({ policy: {} })).message, /version/)
    await failure({ policy: null })
    assert.match((await failure({ policy, serverOptions: ['--absent'] })).message, /--absent/)
  },

  // Against a server that is not mayfly. Prints all that could be logged.
  async misled(url, key) {
    const client = new mayfly.Client({ url, key: `\ufeff${key}\r\n`, retries: 0 })
    const refused = (options) => raised(TypeError, () => new mayfly.Client(options))
    console.log(inspect([
      client,
      await raised(mayfly.ServerError, client.call('redirect')),
      await raised(mayfly.ServerError, client.call('html')),
      await raised(mayfly.ConnectionFailed, client.call('hang-up')),
      await raised(mayfly.ConnectionFailed, list(client.stream(['cut']))),
      await refused({ url, key: `${key}\nX: y` }),
      await refused({ url: url.replace('//', `//u:${key}@`) }),
      await refused({ url: key, key: url }),
    ], { depth: Infinity, showHidden: true }))
    for (const path of ['../escaped', 'a/../../escaped', 'out/escaped']) {
      await raised(mayfly.UnsafePath, (await client.call('files', [path])).save('saved'))
    }
    const paths = ['/absolute', 'link', 'sub/.GIT/config', 'p/*', 'p/*']
    await (await client.call('files', paths)).save('saved')
  },
}

await scenarios[process.argv[2]](...process.argv.slice(3))
