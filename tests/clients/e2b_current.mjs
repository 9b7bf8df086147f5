// Scenarios for the current SDK. Each test_ function is one test of tests/e2e/test_e2b_sdk.py.
import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import http from 'node:http'
import * as e2b from 'e2b'
import { patient, shared, until } from './e2b_support.mjs'

const { Sandbox } = e2b
const sandbox = shared(() =>
  Sandbox.create({ ...patient, envs: { SHARED: 'session', KEPT: 'yes' }, metadata: { 'a b&=': 'x+y%20/é' } }))
const run = async (command, options) => (await sandbox()).commands.run(command, { ...patient, ...options })
const output = async (command, options) => (await run(command, options)).stdout

export async function test_commands() {
  const chunks = []
  const result = await run('echo $SHARED $KEPT $USER $PWD; echo é >&2', {
    envs: { SHARED: 'command' }, onStdout: (text) => chunks.push(text) })
  assert.deepEqual(result, { exitCode: 0, error: undefined, stdout: 'command yes user /home/user\n', stderr: 'é\n' })
  assert.equal(chunks.join(''), result.stdout)
  assert.equal(await output('id -u; pwd; cat', { user: 'root', cwd: '/tmp' }), '0\n/tmp\n')
  await assert.rejects(run('echo out; exit 3'), { name: 'CommandExitError', exitCode: 3, stdout: 'out\n' })
  await assert.rejects(run('true', { cwd: '/nowhere' }), { name: 'InvalidArgumentError', message: /\/nowhere/ })
  await assert.rejects(run('true', { user: 'nobody-here' }), { message: /no user named 'nobody-here'/ })
}

export async function test_output_is_whole_though_a_child_holds_the_pipe() {
  assert.equal((await output('sleep 1000 & echo $! >/tmp/child; head -c 3000000 /dev/zero')).length, 3_000_000)
  await run('kill $(cat /tmp/child)')
}

export async function test_get_host() {
  const box = await sandbox()
  // Node resolves no name under localhost, so the request goes to the server's address.
  const status = (headers) => new Promise((resolve, reject) => {
    const options = { headers: { host: box.getHost(3000), ...headers }, agent: false }
    http.get(process.env.E2B_API_URL, options, (reply) => resolve(reply.resume().statusCode)).on('error', reject)
  })
  assert.equal(box.getHost(3000), `3000-${box.sandboxId}.mayfly.localhost:${new URL(process.env.E2B_API_URL).port}`)
  const token = { 'e2b-traffic-access-token': box.trafficAccessToken }
  assert.deepEqual([await status({}), await status(token)], [403, 502])
  const server = await run('exec python3 -m http.server 3000', { background: true })
  await until(async () => (await status(token)) === 200)
  await server.kill()
}

export async function test_background_commands() {
  const { commands } = await sandbox()
  const first = await run('echo $$; cat', { background: true, stdin: true })
  await until(() => first.stdout)
  assert.equal(first.stdout, `${first.pid}\n`)
  const listed = (await commands.list()).find(({ pid }) => pid === first.pid)
  assert.deepEqual([listed.cmd, listed.args], ['/bin/bash', ['-l', '-c', 'echo $$; cat']])

  await first.disconnect()
  const second = await commands.connect(first.pid, patient)
  const large = 'x'.repeat(1_500_000)
  await commands.sendStdin(first.pid, large)
  const input = commands.streamInput(first.pid)
  await input.send('streamed')
  await until(() => second.stdout.endsWith('streamed'))
  await input.close()
  await commands.closeStdin(first.pid)
  assert.ok((await second.wait()).stdout === `${large}streamed`)
  await assert.rejects(commands.connect(first.pid), e2b.NotFoundError)
}

export async function test_kill_and_timeout() {
  const { commands } = await sandbox()
  const sleeper = await run('sleep 1000', { background: true })
  await assert.rejects(commands.sendStdin(sleeper.pid, 'x'), /no stdin/)
  assert.equal(await sleeper.kill(), true)
  await assert.rejects(sleeper.wait(), { exitCode: -1, error: 'signal: killed' })
  assert.equal(await sleeper.kill(), false)

  await assert.rejects(run('sleep 1001', { timeoutMs: 1000 }), e2b.TimeoutError)
  await until(async () => (await commands.list()).length === 0)
}

export async function test_terminal() {
  const { pty } = await sandbox()
  let screen = ''
  const shell = await pty.create({ ...patient, cols: 100, rows: 30, onData: (data) => (screen += Buffer.from(data)) })
  const type = (text) => pty.sendInput(shell.pid, Buffer.from(text))
  await type('stty size; echo $TERM\n')
  await until(() => screen.includes('30 100\r\nxterm-256color'))
  await pty.resize(shell.pid, { cols: 91, rows: 17 })
  await type('stty size; exit 4\n')
  await assert.rejects(shell.wait(), { exitCode: 4 })
  assert.match(screen, /17 91/)
}

export async function test_file_contents() {
  const { files } = await sandbox()
  const name = 'new/a b+%41"é.txt'
  assert.deepEqual(await files.write(name, 'one'),
    { name: 'a b+%41"é.txt', type: 'file', path: `/home/user/${name}`, metadata: undefined })
  assert.equal(await files.read(`~/${name}`), 'one')
  await files.write([{ path: '/tmp/many/empty', data: '' }, { path: 'new/é 2', data: 'two' }])
  assert.deepEqual([await files.read('/tmp/many/empty'), await files.read('new/é 2')], ['', 'two'])
  assert.equal(await output('stat -c %U new "new/é 2"'), 'user\nuser\n')

  const bytes = randomBytes(700_000)
  for (const [data, options] of [[new Blob([bytes]), {}], [new Blob([bytes]).stream(), { gzip: true }]]) {
    await files.write('/tmp/large', data, options)
    assert.ok(bytes.equals(await files.read('/tmp/large', { format: 'bytes' })))
    await files.remove('/tmp/large')
  }
  assert.match(await files.read('/proc/version'), /^Linux/)
  await assert.rejects(files.read('missing'), e2b.FileNotFoundError)
  await assert.rejects(files.read('/tmp'), { name: 'InvalidArgumentError', message: /directory/ })
  await assert.rejects(files.read('/dev/zero'), /not a regular file/)
  await assert.rejects(files.write('/tmp', 'x'), e2b.InvalidArgumentError)
}

export async function test_folders_and_entries() {
  const { files } = await sandbox()
  assert.deepEqual([await files.makeDir('tree/sub'), await files.makeDir('tree/sub')], [true, false])
  await files.write('tree/sub/file', 'four', { metadata: { Origin: 'test' } })
  await run('cd tree; ln -s sub link; touch -d @1000000000 sub/file; touch $\'bad\\xff\'')
  assert.deepEqual(await files.getInfo('tree/sub/file'), {
    name: 'file', type: 'file', path: '/home/user/tree/sub/file', size: 4, mode: 0o644, permissions: '-rw-r--r--',
    owner: 'user', group: 'user', modifiedTime: new Date(1e12), symlinkTarget: undefined, metadata: { origin: 'test' } })
  const listing = async (depth) => (await files.list('tree', { depth })).map(({ name, type }) => `${name} ${type}`)
  assert.deepEqual(await listing(1), ['bad\ufffd file', 'link symlink', 'sub dir'])
  assert.deepEqual((await listing(2)).slice(2), ['sub dir', 'file file'])
  assert.equal((await files.getInfo('tree/link')).symlinkTarget, '/home/user/tree/sub')

  assert.equal((await files.rename('tree/sub/file', 'moved/file')).path, '/home/user/moved/file')
  await files.write('moved/file', '')
  assert.equal((await files.getInfo('moved/file')).metadata, undefined)
  await files.remove('tree')
  assert.deepEqual([await files.exists('tree'), await files.exists('moved/file/below')], [false, false])
  await assert.rejects(files.list('tree'), e2b.FileNotFoundError)
  await assert.rejects(files.rename('tree', 'other'), e2b.FileNotFoundError)
  const many = await Promise.all(Array.from({ length: 40 }, () => files.exists('moved')))
  assert.ok(many.every(Boolean))
}

export async function test_watching() {
  const { files } = await sandbox()
  const seen = []
  let ending
  await files.makeDir('watched')
  await files.watchDir('watched', ({ type, name, entry }) => seen.push(`${type} ${name}${entry ? '!' : ''}`),
    { ...patient, recursive: true, includeEntry: true, onExit: (error) => (ending = error) })
  await files.write('watched/a/b/file', 'x')
  await until(() => seen.includes('create a/b/file!'))
  await files.rename('watched/a', 'watched/c')
  await until(() => seen.includes('create c!'))
  assert.ok(seen.includes('rename a'))
  await run('echo >watched/c/b/file; chmod 600 watched/c/b/file')
  await until(() => seen.includes('write c/b/file!') && seen.includes('chmod c/b/file!'))
  await run('cd watched; sleep 1000 >/dev/null 2>&1 &')
  await files.remove('watched')
  await until(() => ending)
  assert.match(ending.message, /watched folder was removed/)
  assert.ok(seen.includes('remove c/b/file'))
  await assert.rejects(files.watchDir('watched', () => {}), e2b.FileNotFoundError)
}

export async function test_signed_urls() {
  const box = await sandbox()
  const body = new FormData()
  body.append('file', new Blob(['<script>']), '/etc/not-signed-for')
  const upload = await box.uploadUrl('signed file+', { useSignatureExpiration: 1000 })
  assert.equal((await fetch(upload, { method: 'POST', body })).status, 200)
  const download = await box.downloadUrl('signed file+')
  const answer = await fetch(download)
  assert.equal(await answer.text(), '<script>')
  assert.equal(answer.headers.get('content-disposition'), "attachment; filename*=UTF-8''signed%20file%2B")

  const expired = await box.downloadUrl('signed file+', { useSignatureExpiration: -5 })
  for (const [url, method] of [
    [upload, 'GET'], [download, 'POST'], [download.replace('signed', 'other'), 'GET'], [expired, 'GET'],
    [`${download}&username=root`, 'GET'], [expired.replace(/&signature_expiration=\d+/, ''), 'GET'],
  ]) assert.equal((await fetch(url, { method })).status, 401, `${method} ${url}`)
}

export async function test_metrics() {
  const box = await sandbox()
  const [first] = await box.getMetrics()
  assert.deepEqual([first.cpuCount, first.memTotal, first.diskTotal], [1, 512 << 20, 1 << 30])
  assert.ok(first.memUsed > 0 && first.memUsed < first.memTotal)
  await run('fallocate -l 50M /tmp/ballast')
  await until(async () => (await box.getMetrics()).some((each) => each.diskUsed >= first.diskUsed + (50 << 20)))
  assert.ok((await box.getMetrics()).some(({ cpuUsedPct }) => cpuUsedPct > 0))
  assert.deepEqual(await box.getMetrics({ end: new Date(1000) }), [])
}

export async function test_lifecycle() {
  const other = await sandbox()
  const box = await Sandbox.create({ ...patient, metadata: { 'a b&=': 'other' } })
  const info = await box.getInfo()
  assert.deepEqual([info.templateId, info.state, info.memoryMB], ['base', 'running', 512])
  assert.ok(Math.abs(info.endAt - info.startedAt - patient.timeoutMs) < 1000)

  const ids = async (pages) => (await pages.nextItems()).map(({ sandboxId }) => sandboxId)
  const pages = Sandbox.list({ limit: 1 })
  assert.deepEqual([await ids(pages), await ids(pages), pages.hasNext], [[box.sandboxId], [other.sandboxId], false])
  assert.deepEqual(await ids(Sandbox.list({ query: { metadata: { 'a b&=': 'x+y%20/é' } } })), [other.sandboxId])
  assert.deepEqual(await ids(Sandbox.list({ query: { state: ['paused'] } })), [])

  const again = await Sandbox.connect(box.sandboxId, { timeoutMs: 1000 })
  assert.deepEqual((await again.getInfo()).endAt, info.endAt)
  assert.equal(await again.files.exists('/tmp/ballast'), false)
  const sleeper = await again.commands.run('sleep 1000', { ...patient, background: true })
  await box.setTimeout(1000)
  await assert.rejects(sleeper.wait(), /was not found/)
  assert.deepEqual([await box.isRunning(), await box.kill()], [false, false])
  await assert.rejects(box.files.read('/etc/passwd'), e2b.SandboxNotRunningError)
  await assert.rejects(box.commands.run('true'), e2b.SandboxNotRunningError)
  await assert.rejects(Sandbox.connect(box.sandboxId), e2b.SandboxNotFoundError)
}

export async function test_what_is_not_supported_says_so() {
  const box = await sandbox()
  await assert.rejects(Sandbox.create({ network: { httpsPorts: [8443] } }), /501/)
  await assert.rejects(Sandbox.create({ network: { denyOut: ['example.test'] } }), /400.*example.test/)
  await assert.rejects(box.updateNetwork({ allowOut: ['example.test'] }), /403.*example.test/)
  await box.updateNetwork({ allowInternetAccess: false })
  for (const attempt of [
    () => box.pause(), () => box.fork(), () => box.createSnapshot(),
    () => Sandbox.create({ lifecycle: { onTimeout: 'pause' } }),
    () => box.pause({ mode: 'filesystem' }), () => Sandbox.create({ lifecycle: { onTimeout: 'pause', autoResume: true } }),
  ]) await assert.rejects(attempt, /403.*sessions.snapshots/, String(attempt))
  for (const attempt of [() => e2b.Volume.create('v'), () => Sandbox.create({ volumeMounts: { '/v': 'v' } })])
    await assert.rejects(attempt, /403.*"volumes"/)
  await assert.rejects(Sandbox.create('not-granted'), /403.*"images"/)
  await assert.rejects(Sandbox.create({ apiKey: 'e2b_00' }), e2b.AuthenticationError)
  assert.equal(await box.isRunning(), true)
}

// For tests/e2e/test_api_sandboxes.py, which has made the sandbox.
export async function use_a_native_sandbox() {
  const [info] = await Sandbox.list({ query: { metadata: { made: 'natively' } } }).nextItems()
  const box = await Sandbox.connect(info.sandboxId, patient)
  const { stdout } = await box.commands.run('printf %s $WHO', patient)
  const note = await box.files.read('/tmp/note')
  await box.kill()
  return [info.sandboxId, info.templateId, `${stdout} ${note}`]
}
