// Turns the server's JSON into the client's records, results and errors.
/** @import * as Api from './api.js' */
import {
  ApprovalDenied, BadRequest, Busy, CommandFailed, Conflict, Denied, InvalidInput, NotFound,
  ServerError, ToolFailed, TooLarge, Unauthorized,
} from './errors.js'
import { save } from './files.js'

/** @typedef {Record<string, any>} Json */

const STDERR_QUOTED = 1000

/**
 * Renames only the top level, since what lies below may be the user's own data.
 * @param {Json} document
 * @returns {any}
 */
export function record(document) {
  return Object.fromEntries(Object.entries(document).map(([name, value]) =>
    [name.replace(/_[a-z]/g, (pair) => pair.slice(1).toUpperCase()), value]))
}

/**
 * A member that is also sent in base64 if it is not UTF-8.
 * @param {Json} document
 * @param {string} name
 */
export function exactBytes(document, name) {
  const encoded = document[`${name}_base64`]
  return encoded ? Buffer.from(encoded, 'base64') : Buffer.from(document[name])
}

/** @param {Json} file */
function parseFile(file) {
  const data = Buffer.from(file.content_base64, 'base64')
  const { path, executable = false } = file
  return { path, pathBytes: exactBytes(file, 'path'), data, executable }
}

/**
 * @param {Json} document
 * @returns {Api.Result<any>}
 */
export function parseResult(document) {
  /** @type {Api.ResultFields} */
  const fields = { ...record(document), files: document.files.map(parseFile),
                   usage: record(document.usage), sandbox: record(document.sandbox) }
  /** @type {Omit<Api.Result, keyof Api.ResultFields>} */
  const methods = {
    get stdoutBytes() { return exactBytes(document, 'stdout') },
    get stderrBytes() { return exactBytes(document, 'stderr') },
    describe() {
      const ending = fields.status === 'exited' ? `exited with ${fields.exitCode}`
        : `ended with the status ${fields.status}`
      const quoted = fields.stderr && `: ${JSON.stringify(fields.stderr.slice(-STDERR_QUOTED))}`
      return fields.error?.message ?? `the command ${ending}${quoted}`
    },
    check() {
      if (fields.ok) return result
      throw new CommandFailed(result.describe(),
                              { code: fields.error?.code, result, denials: fields.denials })
    },
    read(path) {
      const file = fields.files.find((each) => each.path === path)
      if (file) return file.data
      throw new NotFound(
        `${JSON.stringify(path)} did not come back: is it in \`collect\`? (${result.describe()})`)
    },
    save: (folder) => save(folder, fields.files, fields.skipped),
  }
  // As a prototype, the methods stay out of console.log() and JSON.stringify().
  /** @type {Api.Result} */
  const result = Object.setPrototypeOf(fields, methods)
  document.files = []
  return result
}

/**
 * @param {number} status
 * @param {Json} document
 */
export function refusal(status, document) {
  const kinds = new Map([
    [400, BadRequest], [401, Unauthorized], [403, Denied], [404, NotFound], [409, Conflict],
    [410, NotFound], [413, TooLarge], [422, ToolFailed], [429, Busy]])
  const result = 'status' in document ? parseResult(document) : undefined
  const code = document.error?.code
  let Kind = code === 'draining' ? Busy : kinds.get(status) ?? ServerError
  if (Kind === Denied && code?.startsWith('approval_')) Kind = ApprovalDenied
  if (result?.status === 'invalid_input') Kind = InvalidInput
  const message = result?.describe() ?? document.error?.message ?? `HTTP status ${status}`
  return new Kind(message, { code, status, result, denials: document.denials })
}
