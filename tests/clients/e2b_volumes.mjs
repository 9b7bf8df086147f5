// E2B's volumes. tests/e2e/test_api_volumes.py runs each of these.
import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { Sandbox, Volume, VolumeNotFoundError, VolumePathNotFoundError } from 'e2b'
import { patient } from './e2b_support.mjs'

process.env.E2B_VOLUME_API_URL = process.env.E2B_API_URL

const paths = (entries) => entries.map((entry) => entry.path)

export async function files() {
  const { volumeId } = await Volume.create('files')
  assert.deepEqual(await Volume.list(), [{ volumeId, name: 'files' }])
  const volume = await Volume.connect(volumeId)
  assert.deepEqual(await volume.list('/', patient), [])

  const bytes = randomBytes(3 << 20)
  const [written] = await Promise.all([
    volume.writeFile('/é 1.bin', new Blob([bytes]), { uid: 7, gid: 8, mode: 0o600 }),
    volume.writeFile('empty', ''),
    volume.makeDir('/a/b', { force: true, ...patient }),
  ])
  const { atime, mtime, ctime, ...rest } = written
  assert.deepEqual(rest, { name: 'é 1.bin', path: '/é 1.bin', type: 'file', size: bytes.length, uid: 7, gid: 8, mode: 0o600 })
  for (const time of [atime, mtime, ctime]) assert.ok(Math.abs(time - Date.now()) < patient.timeoutMs)
  assert.deepEqual(Buffer.from(await volume.readFile('/é 1.bin', { format: 'bytes' })), bytes)
  assert.equal(await volume.readFile('/empty'), '')
  assert.deepEqual(paths(await volume.list('/', { depth: 2, ...patient })), ['/a', '/a/b', '/empty', '/é 1.bin'])

  await assert.rejects(volume.writeFile('/é 1.bin', 'new'), /409/)
  await assert.rejects(volume.makeDir('/x/y', patient), VolumePathNotFoundError)
  assert.equal((await volume.writeFile('/é 1.bin', 'new', { force: true })).mode, 0o600)
  const changed = await volume.updateMetadata('/é 1.bin', { uid: 0, mode: 0o755 }, patient)
  assert.deepEqual([changed.uid, changed.gid, changed.mode, changed.size], [0, 8, 0o755, 3])
  await volume.remove('/a', patient)
  assert.equal(await volume.exists('/a/b', patient), false)

  assert.deepEqual([await Volume.destroy(volumeId), await Volume.destroy(volumeId)], [true, false])
  await assert.rejects(Volume.connect(volumeId), VolumeNotFoundError)
}

export async function mounts() {
  const volume = await Volume.create('mounts')
  await volume.writeFile('/note', 'before')
  const writer = await Sandbox.create({ volumeMounts: { '/mnt/data': volume }, ...patient })
  assert.deepEqual((await writer.getInfo()).volumeMounts, [{ name: 'mounts', path: '/mnt/data' }])
  await writer.commands.run('printf ", during" >>/mnt/data/note', patient)
  assert.equal(await volume.readFile('/note'), 'before, during')
  await volume.writeFile('/sent', 'while mounted')
  assert.equal(await writer.files.read('/mnt/data/sent'), 'while mounted')
  await assert.rejects(Sandbox.create({ volumeMounts: { '/v': 'mounts' }, ...patient }), /409.*in use/)
  await writer.files.write('/mnt/data/last', 'not synced')
  await writer.kill()

  const reader = await Sandbox.create({ volumeMounts: { '/v': 'mounts' }, ...patient })
  assert.equal(await reader.files.read('/v/last'), 'not synced')
  await reader.kill()
  assert.equal(await Volume.destroy(volume.volumeId), true)
}
