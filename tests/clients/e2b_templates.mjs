// Building templates with E2B's npm SDKs. test_e2b_templates.py runs these.
import assert from 'node:assert/strict'
import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import * as e2b from 'e2b'
import * as old from 'e2b-old'
import { PATIENCE, patient, until } from './e2b_support.mjs'

const { Sandbox, Template } = e2b

async function inFolder(files, use) {
  const fileContextPath = mkdtempSync(join(tmpdir(), 'context-'))
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(fileContextPath, name)), { recursive: true })
    if (text.startsWith('->')) symlinkSync(text.slice(2), join(fileContextPath, name))
    else writeFileSync(join(fileContextPath, name), text)
  }
  try {
    return await use({ fileContextPath })
  } finally {
    rmSync(fileContextPath, { recursive: true })
  }
}

async function build(template, name, options = {}) {
  const lines = []
  const onBuildLogs = (entry) => lines.push(entry.message)
  const info = await Template.build(template, name, { onBuildLogs, requestTimeoutMs: PATIENCE, ...options })
  return { ...info, lines }
}

async function output(name, command, options = {}) {
  const sandbox = await Sandbox.create(name, { ...patient, ...options })
  const { stdout } = await sandbox.commands.run(command, patient)
  await sandbox.kill()
  return stdout
}

export async function a_server_is_running_when_the_sandbox_is_returned() {
  const template = (context) => Template(context)
    .fromBaseImage()
    .copy('site', '/srv/site')
    .setWorkdir('/srv/site')
    .setStartCmd('echo $$ >>~/starts; exec python3 -m http.server 8000', e2b.waitForPort(8000))
  assert.equal(await Template.exists('web'), false)
  await inFolder({ 'site/index.html': 'hello' }, async (context) => {
    const first = await build(template(context), 'web', { memoryMB: 256 })
    assert.ok(first.lines.includes('[2/2] WORKDIR /srv/site'), first.lines.join('\n'))
    const again = await build(template(context), 'web', { memoryMB: 256 })
    assert.equal(again.templateId, first.templateId)
    assert.ok(again.lines.includes("Skipping upload of 'site', already cached"))
    assert.ok(again.lines.includes('[1/2] CACHED'))

    const sandbox = await Sandbox.create(first.templateId, patient)
    assert.equal((await sandbox.getInfo()).memoryMB, 256)
    const { stdout } = await sandbox.commands.run('curl -s localhost:8000; wc -l <~/starts', patient)
    assert.equal(stdout, 'hello1\n')
    await sandbox.kill()
  })
  assert.deepEqual([await Template.exists('web'), await Template.exists('base')], [true, true])
}

export async function steps_mean_what_they_do_on_e2b() {
  const files = {
    'src/a.txt': 'a', 'src/deep/b.txt': 'b', 'src/skip.log': 'no', 'src/link.txt': '->a.txt',
    'src/absolute.txt': '->/etc/passwd', 'src/dangling.txt': '->absent.txt',
    'tool "$x".sh': '#!/bin/sh\necho tool', '.dockerignore': '**/*.log',
  }
  await inFolder(files, (context) => build(Template(context)
    .fromTemplate('base')
    .copy('src/*', 'copied')
    .copy('src/**/b.txt', '/opt/globbed', { gzip: false })
    .copy('src/link.txt', 'resolved.txt', { resolveSymlinks: true })
    .copy('tool "$x".sh', '/opt/bin/tool', { user: 'root', mode: 0o755 })
    .setEnvs({ PATH: '/opt/bin:$PATH', ODD: `a "b" 'c' \\d \\$e`, DATA: '$HOME/data' })
    .runCmd('[[ $(tool) == tool ]] && echo $USER $PWD >first')
    .runCmd('whoami >/second', { user: 'root' })
    .setUser('app')
    .setWorkdir('work')
    .runCmd('echo $(whoami) $PWD >third'), 'steps'))
  const shown = await output('steps', `cat third /second /home/user/first; tool; echo "$ODD" $DATA
    cd /home/user; find copied resolved.txt /opt/globbed /opt/bin/tool ! -type d -printf '%p %u %y\\n' | sort`)
  assert.deepEqual(shown.trim().split('\n'), [
    'app /home/app/work', 'root', 'user /home/user', 'tool', `a "b" 'c' \\d $e /home/user/data`,
    '/opt/bin/tool root f', '/opt/globbed/deep/b.txt user f', 'copied/a.txt user f',
    'copied/absolute.txt user l', 'copied/dangling.txt user l',
    'copied/deep/b.txt user f', 'copied/link.txt user l', 'resolved.txt user f'])

  await build(Template().fromTemplate('steps').runCmd('cp third fourth'), 'child')
  await Sandbox.deleteSnapshot('steps')
  assert.equal(await output('child', 'cat fourth; tool'), 'app /home/app/work\ntool\n')
}

export async function a_dockerfile_on_an_image_with_only_busybox() {
  const dockerfile = `FROM busybox
    ARG NAME=dev
    RUN echo built >/made
    USER $NAME
    WORKDIR /home/$NAME/app
    COPY a.txt .`
  await inFolder({ 'a.txt': 'a\n' }, (context) => build(Template(context).fromDockerfile(dockerfile)
    .setStartCmd('sleep 999', e2b.waitForProcess('sleep')), 'small'))
  assert.equal(await output('small', 'id -un; pwd; cat /made a.txt; stat -c %U a.txt; cat /proc/*/comm | grep -c ^sleep'),
    'dev\n/home/dev/app\nbuilt\na\ndev\n1\n')
}

export async function skipping_the_cache() {
  const random = (name) => `cat /proc/sys/kernel/random/uuid | tee ${name}`
  const printed = async (template, options) =>
    (await build(template, 'cache', options)).lines.filter((line) => /^[-0-9a-f]{36}$/.test(line)).length
  const first = () => Template().fromBaseImage().runCmd(random('a'))
  assert.equal(await printed(first().runCmd(random('b'))), 2)
  assert.equal(await printed(first().runCmd(random('b'))), 0)
  assert.equal(await printed(first().skipCache().runCmd(random('b'))), 1)
  assert.equal(await printed(first(), { skipCache: true }), 1)
}

export async function a_failure_names_its_step() {
  const broken = Template().fromBaseImage().setEnvs({ A: 'b' }).runCmd('echo last words; exit 3')
  const info = await Template.buildInBackground(broken, 'broken')
  let status
  await until(async () => (status = await Template.getBuildStatus(info)).status === 'error')
  assert.equal(status.reason.step, '2')
  assert.match(status.reason.message, /^failed to run command 'echo last words; exit 3': .*3/)
  assert.deepEqual(status.reason.logEntries.map((entry) => entry.message), ['last words'])
  assert.equal(await Template.exists('broken'), false)
  await assert.rejects(Sandbox.create('broken'), /no finished build/)

  await assert.rejects(build(Template().fromBaseImage().runCmd('whoami', { user: 'nobody2' }), 'broken'),
    /invalid username: 'nobody2'/)
  await assert.rejects(build(Template().fromBaseImage().setStartCmd('exit 7', 'false'), 'broken'),
    /the start command failed/)
  const lines = []
  await assert.rejects(build(Template().fromBaseImage().setUser('a b'), 'broken',
    { onBuildLogs: (entry) => lines.push(entry.message) }), e2b.BuildError)
  assert.ok(lines.includes('invalid user name: a b'), lines.join('\n'))
  await assert.rejects(build(Template().fromTemplate('absent'), 'broken'), /'absent' was not found/)
}

export async function tags() {
  const version = (text) => Template().fromBaseImage().setEnvs({ VERSION: text })
  const one = await build(version('1'), 'tagged:v1', { tags: ['stable'] })
  const two = await build(version('2'), 'tagged:v2')
  assert.deepEqual([one.tags, two.tags], [['v1', 'stable'], ['v2']])
  assert.deepEqual(await Template.assignTags('tagged:v2', ['stable', 'tagged:default']),
    { buildId: two.buildId, tags: ['stable', 'default'] })
  await Template.removeTags('tagged', 'v2')
  assert.deepEqual((await Template.getTags(one.templateId)).map((each) => [each.tag, each.buildId]),
    [['v1', one.buildId], ['stable', two.buildId], ['default', two.buildId]])
  assert.equal(await output('tagged', 'echo $VERSION') + await output('tagged:v1', 'echo $VERSION'), '2\n1\n')
  await assert.rejects(Sandbox.create('tagged:v2'), /tag 'v2'/)
  await assert.rejects(Template.assignTags('tagged:v1', ':bad'), /400/)
}

export async function an_older_sdk() {
  await inFolder({ a: 'old\n' }, (context) =>
    old.Template.build(old.Template(context).fromBaseImage().copy('a', 'a'), { alias: 'older' }))
  assert.equal(await output('older', 'cat a'), 'old\n')
}
