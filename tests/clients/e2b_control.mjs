// Snapshots' names and denied addresses. tests/e2e/test_e2b_control.py runs these.
import assert from 'node:assert/strict'
import { Sandbox } from 'e2b'
import { patient } from './e2b_support.mjs'

const small = { ...patient, metadata: { 'mayfly.memory': '128M', 'mayfly.disk': '32M' } }

// The key may keep two.
export async function a_name_goes_to_the_newest_snapshot() {
  const box = await Sandbox.create(small)
  const keep = (name, options) => box.createSnapshot({ ...patient, name, ...options })
  const listed = async (name) => (await Sandbox.listSnapshots({ name }).nextItems()).map((each) => each.snapshotId)
  const other = await keep('other')
  const first = await keep('work')
  const second = await keep('work')
  assert.deepEqual(await listed(), [second.snapshotId, other.snapshotId])
  assert.deepEqual([await listed('work'), await listed(other.snapshotId)], [[second.snapshotId], [other.snapshotId]])
  assert.equal(await Sandbox.deleteSnapshot(first.snapshotId), false)

  await assert.rejects(keep('third'), /sessions.snapshots.max/)
  await assert.rejects(keep(other.snapshotId), /409/)
  await assert.rejects(keep('work', { mode: 'full' }), /501/)
  assert.deepEqual(await listed('work'), [second.snapshotId])

  await Sandbox.deleteSnapshot('other')
  await box.pause(patient)
  const third = await keep('work')
  assert.deepEqual(await listed(), [third.snapshotId])
  return box.sandboxId
}

export async function denied_addresses_narrow_the_grant() {
  const box = await Sandbox.create({ ...small, network: { denyOut: ['127.0.0.2'] } })
  const hosts = async () => (await box.getInfo()).network.allowOut ?? []
  assert.deepEqual(await hosts(), ['a.test:81', '[fd00::1]:82', 'named.test'])
  for (const [network, expected] of [
    [{ denyOut: ['127.0.0.0/8', '169.254.169.254'] }, ['[fd00::1]:82', 'named.test']],
    [{ denyOut: ['fc00::/7', '::1', '127.0.0.1/32'] }, ['x.b.test', '*.b.test', 'named.test']],
    [{ denyOut: ['192.0.2.1', '127.0.0.1'], allowOut: ['a.test:81'] }, ['a.test:81']],
    [{ denyOut: ['192.0.2.1'], allowInternetAccess: false }, []],
  ]) {
    await box.updateNetwork(network)
    assert.deepEqual(await hosts(), expected, JSON.stringify(network))
  }
  for (const range of ['192.0.2.1', '10.0.0.0/7', '::/0', '2001:db8::/32', '::ffff:0:0/96'])
    await assert.rejects(box.updateNetwork({ denyOut: [range] }), /501.*named.test/, range)
  for (const range of ['a.test', '10.0.0.0/33', '10.0.0.0/', '10.0.0.0/-1', ''])
    await assert.rejects(box.updateNetwork({ denyOut: [range] }), /400/, range)
  await assert.rejects(box.updateNetwork({ denyOut: Array(1001).fill('10.0.0.1') }), /400.*1000/)
  assert.deepEqual(await hosts(), [])
}
