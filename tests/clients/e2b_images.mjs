// What an image's own settings mean in a sandbox. test_e2b_images.py makes the images.
import assert from 'node:assert/strict'
import { Sandbox } from 'e2b'
import { patient, until } from './e2b_support.mjs'

async function typed(sandbox, line, expected) {
  let screen = ''
  const onData = (data) => (screen += Buffer.from(data))
  const terminal = await sandbox.pty.create({ cols: 200, rows: 24, onData, ...patient })
  await sandbox.pty.sendInput(terminal.pid, Buffer.from(`${line}; echo end$((1+1))\n`))
  await until(() => screen.includes('end2'))
  assert.ok(screen.includes(expected), screen)
}

export async function path_and_workdir() {
  const sandbox = await Sandbox.create('venv', patient)
  const run = async (line, options) => (await sandbox.commands.run(line, { ...patient, ...options })).stdout
  assert.equal(await run('echo $PATH; pwd; env | grep -c MAYFLY_PATH || true'), '/opt/venv/bin:/usr/bin:/bin\n/srv/app\n0\n')
  assert.equal((await sandbox.files.write('sub/a.txt', 'text')).path, '/srv/app/sub/a.txt')
  assert.equal((await sandbox.files.rename('sub/a.txt', 'sub/b.txt')).path, '/srv/app/sub/b.txt')
  assert.equal(await run('cat b.txt', { cwd: 'sub' }), 'text')
  await sandbox.files.write('~/.profile', 'PATH=$HOME/bin:$PATH\n')
  assert.equal(await run('echo $PATH; pwd', { envs: { PATH: '/x:/bin' }, cwd: '~' }), '/home/user/bin:/x:/bin\n/home/user\n')
  await typed(sandbox, 'echo $PATH $PWD', '/home/user/bin:/opt/venv/bin:/usr/bin:/bin /srv/app')
  await sandbox.kill()
}

export async function no_bash() {
  const sandbox = await Sandbox.create('busybox', patient)
  assert.equal((await sandbox.commands.run('echo $((6 * 7))', patient)).stdout, '42\n')
  await typed(sandbox, 'echo $((6 * 7))', '42')
  await sandbox.kill()
}
