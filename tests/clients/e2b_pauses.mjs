// E2B's pauses and snapshots, on any engine. tests/e2e/test_idle.py runs each of these.
import assert from 'node:assert/strict'
import http from 'node:http'
import { Sandbox } from 'e2b'
import { patient, until } from './e2b_support.mjs'

const small = { ...patient, metadata: { 'mayfly.memory': '128M', 'mayfly.disk': '32M' } }
// /dev/shm is in memory, and the home folder is on the disk.
const WRITE = 'echo disk >note; echo memory >/dev/shm/note'
const notes = async (box) => (await box.commands.run('cat note /dev/shm/note; true', patient)).stdout

export async function file_system_alone() {
  const box = await Sandbox.create(small)
  await box.commands.run(WRITE, patient)
  const { snapshotId } = await box.createSnapshot({ ...patient, mode: 'filesystem' })
  assert.equal(await notes(box), 'disk\nmemory\n')
  assert.equal(await notes(await Sandbox.create(snapshotId, patient)), 'disk\n')

  assert.equal(await box.pause({ ...patient, mode: 'filesystem' }), true)
  assert.equal(await notes(await box.connect(patient)), 'disk\n')
  await box.commands.run(WRITE, patient)
  await box.pause(patient)
  assert.equal(await notes(await box.connect({ ...patient, onResume: 'reboot' })), 'disk\n')
}

export async function auto_resume() {
  const box = await Sandbox.create({ ...small, lifecycle: { onTimeout: 'pause', autoResume: true } })
  const state = async () => (await box.getInfo()).state
  const expire = async () => {
    await box.setTimeout(1000)
    await until(async () => (await state()) === 'paused')
  }
  const status = (token) => new Promise((resolve, reject) => {
    const options = { headers: { host: box.getHost(8000), 'e2b-traffic-access-token': token }, agent: false }
    http.get(process.env.E2B_API_URL, options, (reply) => resolve(reply.resume().statusCode)).on('error', reject)
  })
  await box.commands.run(`${WRITE}; exec python3 -m http.server 8000`, { ...patient, background: true })
  await until(async () => (await status(box.trafficAccessToken)) === 200)

  await expire()
  assert.deepEqual([await status('wrong'), await state()], [403, 'paused'])
  assert.deepEqual([await status(box.trafficAccessToken), await state()], [200, 'running'])
  await expire()
  assert.equal(await notes(box), 'disk\nmemory\n')
}
