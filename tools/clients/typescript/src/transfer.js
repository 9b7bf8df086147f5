// Copies of files and folders, to and from a sandbox that is running.
/** @import { Json } from './documents.js' */
/** @import { Entry } from './files.js' */
/** @import { Connection, Request } from './http.js' */
import * as fs from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'

import { BadRequest, NotFound, ServerError, TooLarge } from './errors.js'
import { encodeEntry, isExecutable, replace, save, split, walk } from './files.js'
import { pieces, route } from './http.js'
import { complete, prepare } from './runs.js'

// A folder is sent in requests of about this size, and a larger file in a stream of its own.
const BATCH_SIZE = 4 << 20
const ENTRY_COST = 512

/**
 * @param {string} method
 * @param {string} id
 * @param {string} path
 * @param {string} [user]
 * @returns {Request}
 */
export function fileRequest(method, id, path, user) {
  const query = { path, user }
  return { method, path: route('sandboxes', id, 'files'), query, isRepeatable: true }
}

/**
 * Sends a file of this machine as a request's body.
 * @param {Connection} connection
 * @param {Request} request
 * @param {string} source
 */
export async function sendFile(connection, request, source) {
  const file = await fs.open(source)
  try {
    return await connection.ask({ ...request, body: file.createReadStream({ autoClose: false }) })
  } finally {
    await file.close()
  }
}

/**
 * Saves the answer to a request. One that breaks off leaves any old file.
 * @param {Connection} connection
 * @param {Request} request
 * @param {string} target
 */
export async function receiveFile(connection, request, target) {
  const response = await connection.open(request)
  try {
    await fs.mkdir(dirname(target), { recursive: true })
    await replace(dirname(target), split(basename(target)), pieces(response))
  } finally {
    response.destroy()
  }
}

/**
 * An exec with no command.
 * @param {Connection} connection
 * @param {string} id
 * @param {Json} json
 */
async function copy(connection, id, json) {
  const request = await prepare(connection, route('sandboxes', id, 'exec'), {})
  const result = await complete(connection, { ...request, json })
  if (!result.error) return result
  const kinds = new Map(
    [['output_missing', NotFound], ['too_large', TooLarge], ['bad_path', BadRequest]])
  const { code } = result.error
  throw new (kinds.get(code) ?? ServerError)(result.describe(), { code, result })
}

/** @param {Entry} entry */
const isLarge = ({ info }) => info.isFile() && info.size > BATCH_SIZE

/**
 * All but the large files.
 * @param {readonly Entry[]} entries
 */
async function* batches(entries) {
  let batch = []
  let size = 0
  for (const entry of entries.filter((each) => !isLarge(each))) {
    batch.push(await encodeEntry(entry))
    size += ENTRY_COST + entry.info.size
    if (size > BATCH_SIZE) {
      yield batch
      batch = []
      size = 0
    }
  }
  if (batch.length > 0 || entries.length === 0) yield batch
}

/**
 * @param {Connection} connection
 * @param {string} id
 * @param {string} source
 * @param {string} path
 * @param {readonly string[]} exclude
 */
export async function upload(connection, id, source, path, exclude) {
  const info = await fs.stat(source)
  const entries = info.isDirectory() ? await walk(source, exclude) : [{ path, source, info }]
  for await (const batch of batches(entries)) {
    await copy(connection, id, { files: info.isDirectory() ? [{ path, entries: batch }] : batch })
  }
  for (const entry of entries.filter(isLarge)) {
    const place = info.isDirectory() ? `${path}/${entry.path}` : path
    const query = { path: place, executable: isExecutable(entry.info) }
    await sendFile(connection, { ...fileRequest('PUT', id, place), query }, entry.source)
  }
}

/**
 * @param {Connection} connection
 * @param {string} id
 * @param {string} path
 * @param {string} target
 * @param {readonly string[]} exclude
 */
export async function download(connection, id, path, target, exclude) {
  const info = await fs.stat(target).catch(() => undefined)
  const place = info?.isDirectory() ? join(target, basename(path)) : target
  try {
    await receiveFile(connection, fileRequest('GET', id, path), place)
    return { paths: [place], skipped: [] }
  } catch (error) {
    // The server refuses to read a folder as a file.
    if (!(error instanceof BadRequest)) throw error
  }
  const result = await copy(connection, id, { collect: [path], exclude })
  return save(target, result.files, result.skipped, path)
}
