// Starting a command or a tool's call, and following it to its result.
/** @import * as Api from './api.js' */
/** @import { Json } from './documents.js' */
/** @import { Connection, Request } from './http.js' */
import { randomUUID } from 'node:crypto'

import { exactBytes, parseResult, record, refusal } from './documents.js'
import { ConnectionFailed, MayflyError, NotFound } from './errors.js'
import { encodeFiles } from './files.js'
import { pause, pieces, route } from './http.js'

const POLL_MS = 30_000
const POLL_GRACE_MS = 60_000
const POLL_INTERVAL_MIN_MS = 250
const CLEANUP_TIMEOUT_MS = 40_000
const NEWLINE = 10

/**
 * Options, under the API's names.
 * @param {Json} options
 * @returns {Json}
 */
export function toFields(options) {
  return Object.fromEntries(Object.entries(options).map(([name, value]) =>
    [name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`), value]))
}

/** @param {readonly string[]} command */
export function checkCommand(command) {
  if (Array.isArray(command)) return command
  throw new TypeError('a command is an array, such as ["ls", "-l"] or ["sh", "-c", SCRIPT]')
}

/**
 * The request for a run, a call, an exec or a new sandbox.
 * @param {Connection} connection
 * @param {string} path
 * @param {Json} options
 * @returns {Promise<Request>}
 */
export async function prepare(connection, path, { signal, idempotencyKey, ...options }) {
  const json = toFields(options)
  if (json.stdin instanceof Uint8Array) {
    json.stdin_base64 = Buffer.from(json.stdin).toString('base64')
    delete json.stdin
  }
  if (json.files) json.files = await encodeFiles(json.files, json.exclude ?? [])
  // A key makes the server store the request. With a private server there is no network to fail.
  const key = idempotencyKey ?? (json.stream || connection.isPrivate ? undefined : randomUUID())
  /** @type {Record<string, string>} */
  const headers = key === undefined ? {} : { 'Idempotency-Key': encodeURIComponent(key) }
  return { method: 'POST', path, json, headers, isRepeatable: key !== undefined, signal }
}

/**
 * @param {Connection} connection
 * @returns {Promise<Api.Approval[]>}
 */
export async function listApprovals(connection) {
  const answer = await connection.ask({ method: 'GET', path: route('approvals'), asApprover: true })
  return answer.approvals.map(record)
}

/**
 * @param {Connection} connection
 * @param {string} id
 * @param {boolean} allow
 * @param {string} [reason]
 */
export async function answerApproval(connection, id, allow, reason) {
  await connection.ask({ method: 'POST', path: route('approvals', id, allow ? 'allow' : 'deny'),
                         json: { reason }, asApprover: true })
}

/** @param {unknown} error */
export function unlessNotFound(error) {
  if (!(error instanceof NotFound)) throw error
}

/** @implements {Api.Run<any>} */
export class Run {
  #connection
  /** @type {Api.Result<any> | undefined} */
  #result

  /**
   * @param {Connection} connection
   * @param {Json} document
   */
  constructor(connection, document) {
    this.#connection = connection
    /** @type {string} */
    this.id = document.run ?? document.id
    this.state = this.#read(document)
  }

  /**
   * @param {Json} document
   * @returns {Api.RunState}
   */
  #read(document) {
    if ('status' in document) this.#result = parseResult(document)
    return document.state ?? 'finished'
  }

  /**
   * @param {number} milliseconds
   * @param {AbortSignal | undefined} signal
   */
  async #poll(milliseconds, signal) {
    const began = performance.now()
    try {
      this.state = this.#read(await this.#connection.ask({
        method: 'GET', path: route('runs', this.id), query: { wait: `${milliseconds}ms` },
        timeoutMs: milliseconds + POLL_GRACE_MS, signal }))
    } catch (error) {
      if (error instanceof MayflyError) error.runId = this.id
      throw error
    }
    // A server that is stopping answers at once.
    const rest = POLL_INTERVAL_MIN_MS - (performance.now() - began)
    if (!this.#result && rest > 0) await pause(rest, signal)
  }

  /**
   * @param {Api.Approver} approver
   * @param {AbortSignal | undefined} signal
   */
  async #consult(approver, signal) {
    const approval = (await listApprovals(this.#connection)).find((each) => each.id === this.id)
    const verdict = approval && await approver(approval)
    signal?.throwIfAborted()
    if (verdict === undefined) return
    // Text such as "no" is truthy, and must not approve anything.
    if (typeof verdict !== 'boolean') {
      throw new TypeError('onApproval must return true, false or undefined')
    }
    // Someone else may have answered, or the time run out. The result says which.
    await answerApproval(this.#connection, this.id, verdict).catch(unlessNotFound)
  }

  /** @type {Api.Run<any>['wait']} */
  async wait({ onApproval, signal } = {}) {
    while (!this.#result) {
      if (onApproval && this.state === 'awaiting_approval') {
        await this.#consult(onApproval, signal)
        onApproval = undefined
      }
      // The server does not end a poll when a queued run begins to await approval.
      await this.#poll(onApproval && this.state === 'queued' ? 1000 : POLL_MS, signal)
    }
    return this.#result
  }

  async cancel() {
    if (this.#result) return
    await this.#connection.ask(
      { method: 'POST', path: route('runs', this.id, 'cancel'), isRepeatable: true })
  }

  /** @type {Api.Run['logs']} */
  async logs() {
    const path = route('runs', this.id, 'logs')
    return record(await this.#connection.ask({ method: 'GET', path }))
  }
}

/**
 * If the caller aborts before the run's id has come, its key cancels it.
 * @param {Connection} connection
 * @param {Request} request
 */
export async function start(connection, request) {
  const key = { 'Idempotency-Key': request.headers?.['Idempotency-Key'] ?? randomUUID() }
  const headers = { ...request.headers, ...key, Prefer: 'respond-async' }
  request.signal?.throwIfAborted()
  try {
    return new Run(connection, await connection.ask({ ...request, headers }))
  } catch (error) {
    if (request.signal?.aborted) {
      // In a cluster, a command is on the node that its sandbox's id names.
      const node = /^\/v1\/sandboxes\/([a-z0-9]+)-/.exec(request.path)?.[1]
      await cleanUp(connection, { method: 'POST', path: route('run', 'cancel'),
                                  headers: { ...key, ...node && { 'Mayfly-Node': node } } })
    }
    throw error
  }
}

/**
 * One brief attempt, which must not hide the error that is on its way.
 * @param {Connection} connection
 * @param {Request} request
 */
export function cleanUp(connection, request) {
  const brief = { retries: 0, timeoutMs: CLEANUP_TIMEOUT_MS, signal: undefined }
  return connection.ask({ ...request, ...brief }).catch(() => undefined)
}

/**
 * Cancels the run if the caller aborts. Hanging up does that unless the run is stored, so one with
 * an idempotency key is started asynchronously, which gives its id.
 * @param {Connection} connection
 * @param {Request} request
 * @param {Api.Approver} [onApproval]
 */
export async function complete(connection, request, onApproval) {
  const run = request.isRepeatable ? await start(connection, request)
    : new Run(connection, await connection.ask(request))
  try {
    return await run.wait({ onApproval, signal: request.signal })
  } catch (error) {
    if (!(error instanceof MayflyError && error.runId)) {
      await cleanUp(connection, { method: 'POST', path: route('runs', run.id, 'cancel') })
    }
    throw error
  }
}

/**
 * @param {AsyncIterable<Buffer>} body
 * @returns {AsyncGenerator<Json>}
 */
async function* events(body) {
  let parts = []
  for await (let piece of body) {
    for (let end; (end = piece.indexOf(NEWLINE)) >= 0; piece = piece.subarray(end + 1)) {
      const line = Buffer.concat([...parts, piece.subarray(0, end)]).toString()
      parts = []
      if (line) yield JSON.parse(line)
    }
    parts.push(piece)
  }
}

/** @implements {Api.Stream} */
export class Stream {
  #outputs
  /** @type {Api.Result | undefined} */
  #result

  /**
   * @param {Connection} connection
   * @param {() => Request | Promise<Request>} makeRequest
   */
  constructor(connection, makeRequest) {
    this.#outputs = this.#read(connection, makeRequest)
  }

  get result() {
    if (this.#result) return this.#result
    throw new Error('only a command\'s stream that was read to its end has a result')
  }

  /**
   * @param {Connection} connection
   * @param {() => Request | Promise<Request>} makeRequest
   * @returns {AsyncGenerator<Api.Output>}
   */
  async* #read(connection, makeRequest) {
    const request = await makeRequest()
    for await (const event of events(pieces(await connection.open(request), request.signal))) {
      if (event.event === 'stdout' || event.event === 'stderr') {
        yield { stream: event.event, text: event.data, data: exactBytes(event, 'data') }
      } else if (event.event === 'result' || event.event === 'end') {
        if (event.result?.status === 'denied') throw refusal(403, event.result)
        this.#result = event.result && parseResult(event.result)
        return
      }
    }
    throw new ConnectionFailed('the stream was cut short', { code: 'interrupted' })
  }

  [Symbol.asyncIterator]() {
    return this.#outputs
  }
}
