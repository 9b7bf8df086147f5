// Files on this machine: reading those that are sent, and writing those that come back.
/** @import * as Api from './api.js' */
/** @import { Stats } from 'node:fs' */
import { randomBytes } from 'node:crypto'
import * as fs from 'node:fs/promises'
import { basename, join, resolve } from 'node:path'

import { BadRequest, TooLarge, UnsafePath } from './errors.js'

/**
 * A file, folder or link to send. `path` is its place in the copy.
 * @typedef {{path: string, source: string, info: Stats}} Entry
 */

// In base64, more would not fit in a string.
const SENT_MAX = 384e6

/**
 * @param {string} path
 * @param {string | Uint8Array} content
 */
function inline(path, content) {
  return { path, content_base64: Buffer.from(content).toString('base64') }
}

/** @param {Stats} info */
export const isExecutable = (info) => (info.mode & 0o100) !== 0

/** @param {Entry} entry */
export async function encodeEntry({ path, source, info }) {
  if (info.isDirectory()) return { path, folder: true }
  if (info.isSymbolicLink()) return { path, link: await fs.readlink(source) }
  return { ...inline(path, await fs.readFile(source)), executable: isExecutable(info) }
}

/**
 * The rule of `mayfly run --exclude`, as a test of a path. A folder's ends in a slash.
 * @param {string} pattern
 */
function compileGlob(pattern) {
  const glob = pattern.replace(/\/$/, '')
  const start = !glob.includes('/') || glob.startsWith('**/') ? '(.*/)?' : ''
  const any = glob.includes('/') ? '.' : '[^/]'
  const body = glob.replace(/^(\.|\*\*)?\//, '').replace(/\[[!^]?.[^\]]*\]|\*+|\W/gsu, (part) => {
    if (part.startsWith('*')) return `${any}*`
    if (part === '?') return any
    if (part.startsWith('[') && part.length > 1) {
      return `[${part.slice(1, -1).replace(/^!/, '^').replace(/[\\\]]/g, '\\$&')}]`
    }
    return `\\u{${part.codePointAt(0)?.toString(16)}}`
  })
  return new RegExp(`^${start}${body}(?<!/)/${glob === pattern ? '?' : ''}$`, 'su')
}

/**
 * Follows no link, and leaves out devices, sockets and FIFOs.
 * @param {string} root
 * @param {readonly string[]} exclude
 */
export async function walk(root, exclude) {
  const patterns = exclude.map(compileGlob)
  /** @type {Entry[]} */
  const entries = []
  const folders = ['']
  for (const folder of folders) {
    for (const name of await fs.readdir(join(root, folder), 'buffer')) {
      const path = folder + name.toString()
      const source = join(root, path)
      const info = await fs.lstat(Buffer.concat([Buffer.from(join(root, folder, '/')), name]))
      const tested = info.isDirectory() ? `${path}/` : path
      if (!(info.isFile() || info.isDirectory() || info.isSymbolicLink())
          || patterns.some((pattern) => pattern.test(tested))) continue
      if (!name.equals(Buffer.from(name.toString()))) {
        throw new BadRequest(`cannot send ${JSON.stringify(source)}, whose name is not UTF-8`)
      }
      entries.push({ path, source, info })
      if (info.isDirectory()) folders.push(tested)
    }
  }
  return entries
}

/** @param {string} path */
export const baseName = (path) => basename(resolve(path))

/**
 * A request's "files".
 * @param {Api.Files} files
 * @param {readonly string[]} exclude
 */
export async function encodeFiles(files, exclude) {
  if (typeof files === 'string' || files instanceof Map) {
    throw new TypeError('files is an array of paths, or an object of contents by path')
  }
  /** @type {[string, string | Uint8Array | {from: string}][]} */
  const pairs = Array.isArray(files) ? files.map((from) => [baseName(from), { from }])
    : Object.entries(files)
  const items = []
  let size = 0
  for (const [path, content] of pairs) {
    if (typeof content === 'string' || content instanceof Uint8Array) {
      items.push(inline(path, content))
      continue
    }
    const info = await fs.stat(content.from)
    const entries = info.isDirectory() ? await walk(content.from, exclude)
      : [{ path, source: content.from, info }]
    size = entries.reduce((sum, entry) => sum + entry.info.size, size)
    if (size > SENT_MAX) {
      throw new TooLarge('the files are over 384 MB, too much for one request: use upload()')
    }
    const encoded = []
    for (const entry of entries) encoded.push(await encodeEntry(entry))
    items.push(info.isDirectory() ? { path, entries: encoded } : encoded[0])
  }
  return items
}

/**
 * A path with names that need not be UTF-8.
 * @param {string} folder
 * @param {readonly string[]} parts each with a character for each byte
 */
function below(folder, parts) {
  return Buffer.concat([Buffer.from(join(folder, '/')), Buffer.from(parts.join('/'), 'latin1')])
}

/** @param {Uint8Array | string} path */
export function split(path) {
  return Buffer.from(path).toString('latin1').split('/').filter((part) => part && part !== '.')
}

/**
 * Writes a file that takes the place of any old one once it is whole. A link there is not followed.
 * @param {string} folder
 * @param {readonly string[]} parts from split()
 * @param {Uint8Array | AsyncIterable<Uint8Array>} content
 */
export async function replace(folder, parts, content, mode = 0o666) {
  const draft = below(folder, [...parts.slice(0, -1), `.mayfly-${randomBytes(8).toString('hex')}`])
  try {
    await fs.writeFile(draft, content, { flag: 'wx', mode })
    await fs.rename(draft, below(folder, parts))
  } catch (error) {
    await fs.rm(draft, { force: true })
    throw error
  }
}

/**
 * @param {string} root
 * @param {readonly string[]} parts
 * @param {Api.ReturnedFile} file
 */
async function writeBelow(root, parts, file) {
  for (let depth = 1; depth < parts.length; depth++) {
    const folder = below(root, parts.slice(0, depth))
    const info = await fs.lstat(folder).catch(() => undefined)
    if (info && !info.isDirectory()) {
      throw new UnsafePath(`cannot save ${JSON.stringify(file.path)} in ${root}: `
        + `${JSON.stringify(parts[depth - 1])} is a link, or is not a folder`)
    }
    if (!info) await fs.mkdir(folder, { recursive: true })
  }
  await replace(root, parts, file.data, file.executable ? 0o777 : 0o666)
}

/**
 * Each file's path must begin with `origin`, which `root` stands for.
 * @param {string} root
 * @param {readonly Api.ReturnedFile[]} files
 * @param {readonly Api.Skipped[]} alreadySkipped
 * @returns {Promise<Api.Saved>}
 */
export async function save(root, files, alreadySkipped, origin = '') {
  const top = split(origin)
  const skipped = [...alreadySkipped]
  /** @type {Map<string, Api.ReturnedFile>} */
  const places = new Map()
  for (const [number, file] of files.entries()) {
    const whole = split(file.pathBytes)
    const parts = whole.slice(top.length)
    if (top.some((part, i) => whole[i] !== part) || parts.length === 0 || parts.includes('..')
        || file.pathBytes.includes(0)) {
      throw new UnsafePath(
        `cannot save ${JSON.stringify(file.path)}, which would not be in ${root}`)
    }
    // Git runs the programs that its config and hooks name.
    if (parts.some((part) => part.toLowerCase() === '.git')) {
      skipped.push({ path: file.path, reason: 'git_data' })
      continue
    }
    // A tool may hide its files' names, and they are then all "*".
    let place = parts.join('/')
    while (places.has(place)) place += `.${number}`
    places.set(place, file)
  }
  await fs.mkdir(root, { recursive: true })
  for (const [place, file] of places) await writeBelow(root, place.split('/'), file)
  return { paths: [...places.keys()].map((place) => below(root, [place]).toString()), skipped }
}
