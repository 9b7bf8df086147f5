// Requests to one server: addresses, keys, retries and errors. Node's own HTTP client, with an
// agent of ours, follows no redirect and reads no proxy variable.
/** @import * as Api from './api.js' */
/** @import { Json } from './documents.js' */
/** @import { Address } from './private.js' */
import * as http from 'node:http'
import * as https from 'node:https'
import { resolve } from 'node:path'
import { Readable } from 'node:stream'
import { setTimeout as sleep } from 'node:timers/promises'
import { TLSSocket } from 'node:tls'

import { refusal } from './documents.js'
import { BadRequest, Busy, ConnectionFailed, MayflyError, ServerError, TooLarge } from './errors.js'
import { PrivateServer } from './private.js'

// A server elsewhere that is silent for this long is taken to have gone. It may queue a request for
// 5 minutes, and then pull an image.
const SILENCE_MAX_MS = 900_000
const IDLE_MS = 5000
const BACKOFF_FIRST_MS = 500
const BACKOFF_MAX_MS = 8000
const HELD_MAX = 2 ** 31 - 1
const PROXY_FAILURES = [502, 503, 504]

/**
 * @typedef {object} Request
 * @property {string} method
 * @property {string} path
 * @property {Record<string, string | number | boolean | undefined>} [query]
 * @property {Json | undefined} [json]
 * @property {string | Uint8Array | AsyncIterable<Uint8Array> | undefined} [body]
 * @property {Record<string, string>} [headers]
 * @property {boolean} [isRepeatable] Sending it twice does no harm. That is always so for GET.
 * @property {boolean} [asApprover]
 * @property {number} [retries]
 * @property {number} [timeoutMs]
 * @property {AbortSignal | undefined} [signal]
 */

/**
 * The server decodes a path before it routes it, so an escaped slash would still be one.
 * @param {(string | number)[]} parts
 */
export function route(...parts) {
  const bad = parts.find((part) => /^\.{0,2}$|\//.test(String(part)))
  if (bad === undefined) return `/v1/${parts.map(encodeURIComponent).join('/')}`
  throw new BadRequest(`${JSON.stringify(bad)} cannot be a name or an id`, { code: 'bad_request' })
}

/** @param {string | undefined} key */
function checkKey(key) {
  if (key === undefined || /^[ -~]+$/.test(key.trim())) return key?.trim()
  throw new TypeError('the API key is empty, or has a character that no key has')
}

/**
 * The error does not quote the text, which may be a key in the wrong place.
 * @param {string} text
 */
function parseUrl(text) {
  if (/^unix:./.test(text)) return { socketPath: resolve(text.replace(/^unix:(\/\/)?/, '')) }
  const url = URL.canParse(text) ? new URL(text) : undefined
  if (url && /^https?:$/.test(url.protocol) && url.href === url.origin + url.pathname) {
    return { url }
  }
  throw new TypeError('a server\'s URL is http://HOST:PORT, https://HOST or unix:PATH, with no '
    + 'user or query')
}

/** @param {Request['body']} body */
const isStream = (body) => typeof body === 'object' && !(body instanceof Uint8Array)

export class Connection {
  #options
  /** @type {Address | undefined} */
  #given
  /** @type {PrivateServer | undefined} */
  #server
  #serverOptions
  #policyLine
  #isClosed = false
  #agents

  /** @param {Api.ClientOptions} options */
  constructor(options) {
    const { policy, serverOptions = [], approverKey, node, ca } = options
    const wantsPrivate = policy !== undefined || serverOptions.length > 0
    const url = options.url ?? ((!wantsPrivate && process.env.MAYFLY_URL) || undefined)
    if (url !== undefined && wantsPrivate) {
      throw new TypeError('policy and serverOptions are for a private server, which has no url')
    }
    if (url === undefined && (options.key ?? approverKey ?? node) !== undefined) {
      throw new TypeError('a key or a node needs a server\'s url, or MAYFLY_URL')
    }
    if (url !== undefined) {
      const key = checkKey(options.key ?? (process.env.MAYFLY_API_KEY || undefined))
      this.#given = { url: url.trim(), key, approverKey: checkKey(approverKey) }
      parseUrl(this.#given.url)
    }
    this.isPrivate = url === undefined
    this.#options = options
    const file = typeof policy === 'string' ? resolve(policy) : '-'
    this.#serverOptions = [...serverOptions, ...policy === undefined ? [] : ['--policy', file]]
    this.#policyLine = policy === undefined || file !== '-' ? '' : `${JSON.stringify(policy)}\n`
    // A local connection costs nothing, and a new one cannot have been closed while idle.
    const settings = { keepAlive: !!url && !url.startsWith('unix:'), timeout: IDLE_MS }
    this.#agents = { http: new http.Agent(settings), https: new https.Agent({ ...settings, ca }) }
  }

  /** A private server that has died is replaced. */
  async #address() {
    if (this.#isClosed) throw new ConnectionFailed('the client is closed')
    if (this.#given) return this.#given
    if (!this.#server?.isRunning) {
      this.#server = new PrivateServer(this.#serverOptions, this.#policyLine)
    }
    return this.#server.address
  }

  async close() {
    this.#isClosed = true
    await this.#server?.stop()
    for (const agent of Object.values(this.#agents)) agent.destroy()
  }

  /**
   * Sends no key but what `request.headers` has.
   * @param {Request} request
   * @returns {Promise<http.IncomingMessage>}
   */
  async sendOnce({ method, path, query = {}, json, body, headers, timeoutMs, signal }) {
    const address = await this.#address()
    signal?.throwIfAborted()
    const { socketPath, url = new URL('http://localhost') } = parseUrl(address.url)
    const search = Object.entries(query).flatMap(([name, value]) =>
      value === undefined ? [] : `${name}=${encodeURIComponent(value)}`).join('&')
    const { node } = this.#options
    const content = json ? JSON.stringify(json) : body
    const isSecure = url.protocol === 'https:'
    const sent = (isSecure ? https : http).request({
      host: url.hostname.replace(/^\[|\]$/g, ''), port: url.port,
      method, socketPath, signal, agent: this.#agents[isSecure ? 'https' : 'http'],
      path: url.pathname.replace(/\/+$/, '') + path + (search && `?${search}`),
      headers: { ...node && { 'Mayfly-Node': encodeURIComponent(node) },
                 ...json && { 'Content-Type': 'application/json' }, ...headers },
    })
    const silence = timeoutMs ?? (this.isPrivate ? 0 : SILENCE_MAX_MS)
    sent.once('socket', (socket) => socket.setTimeout(silence))
    sent.once('timeout', () => sent.destroy(new Error('it timed out')))
    return new Promise((resolve, reject) => {
      sent.once('response', resolve)
      sent.on('error', (error) => {
        const isUntrusted = sent.socket instanceof TLSSocket && !!sent.socket.authorizationError
        reject(signal?.aborted ? signal.reason : failure(error, isUntrusted))
      })
      if (!isStream(content)) return void sent.end(content)
      // A source that fails must break the upload off, or the server would keep a part of it.
      const source = Readable.from(/** @type {AsyncIterable<Uint8Array>} */ (content))
      source.once('error', (error) => {
        reject(error)
        sent.destroy()
      })
      sent.once('close', () => source.destroy())
      source.pipe(sent)
    })
  }

  /** @param {Request} request */
  async #openOnce(request) {
    const address = await this.#address()
    const key = (request.asApprover && address.approverKey) || address.key
    const headers = { ...key && { Authorization: `Bearer ${key}` }, ...request.headers }
    const response = await this.sendOnce({ ...request, headers })
    const status = response.statusCode ?? 0
    if (status < 300) return response
    throw refusal(status, await readDocument(response, request.signal))
  }

  /**
   * Only if the server did nothing, or will recognise the repeat.
   * @param {Request} request
   * @param {unknown} error
   */
  #mayRetry(request, error) {
    if (!(error instanceof MayflyError) || this.#isClosed || isStream(request.body)) return false
    if (error instanceof Busy) return error.denials.length === 0
    const isHarmless = request.isRepeatable || request.method === 'GET'
    if (error instanceof ConnectionFailed) {
      if (this.isPrivate || error.code === 'bad_certificate') return false
      return isHarmless || error.code === 'unreachable'
    }
    return isHarmless && PROXY_FAILURES.includes(error.status ?? 0)
  }

  /**
   * @template T
   * @param {Request} request
   * @param {(response: http.IncomingMessage) => T | Promise<T>} read
   */
  async #retrying(request, read) {
    const retries = request.retries ?? this.#options.retries ?? 5
    for (let attempt = 0; ; attempt++) {
      try {
        return await read(await this.#openOnce(request))
      } catch (error) {
        if (attempt >= retries || !this.#mayRetry(request, error)) throw error
      }
      const delay = Math.min(BACKOFF_FIRST_MS * 2 ** attempt, BACKOFF_MAX_MS)
      await pause(delay * (0.75 + Math.random() / 2), request.signal)
    }
  }

  /**
   * The head of an answer that is a success. Read it with pieces().
   * @param {Request} request
   */
  open(request) {
    return this.#retrying(request, (response) => response)
  }

  /** @param {Request} request */
  ask(request) {
    return this.#retrying(request, (response) => readDocument(response, request.signal))
  }
}

/**
 * @param {number} milliseconds
 * @param {AbortSignal | undefined} signal
 */
export async function pause(milliseconds, signal) {
  await sleep(milliseconds, undefined, { signal }).catch(() => signal?.throwIfAborted())
}

/** @param {unknown} cause */
function failure(cause, isUntrusted = false) {
  const { syscall, code, message } = /** @type {NodeJS.ErrnoException} */ (cause)
  const isUnsent = syscall === 'connect' || syscall === 'getaddrinfo' || code === 'ECONNREFUSED'
  return new ConnectionFailed(`the connection to the server failed: ${message || code}`, {
    code: isUntrusted ? 'bad_certificate' : isUnsent ? 'unreachable' : 'interrupted' })
}

/**
 * A response's body. Leaving the loop early hangs up.
 * @param {http.IncomingMessage} response
 * @param {AbortSignal} [signal]
 * @returns {AsyncGenerator<Buffer>}
 */
export async function* pieces(response, signal) {
  try {
    yield* response
  } catch (error) {
    throw signal?.aborted ? signal.reason : failure(error)
  }
}

/**
 * @param {http.IncomingMessage} response
 * @param {AbortSignal} [signal]
 */
export async function readAll(response, signal) {
  const parts = []
  let size = 0
  for await (const piece of pieces(response, signal)) {
    if ((size += piece.length) > HELD_MAX) {
      throw new TooLarge('the answer is over 2G, too much to hold in memory')
    }
    parts.push(piece)
  }
  return Buffer.concat(parts)
}

/**
 * @param {http.IncomingMessage} response
 * @param {AbortSignal} [signal]
 * @returns {Promise<Json>}
 */
async function readDocument(response, signal) {
  const status = response.statusCode ?? 0
  const text = (await readAll(response, signal)).toString()
  try {
    const document = status === 204 ? {} : JSON.parse(text)
    if (document.constructor === Object && (status < 300 || document.ok === false)) return document
  } catch {
    // It is reported below.
  }
  const hint = status >= 300 && status < 400 ? 'a redirect, which is not followed' : 'not mayfly\'s'
  throw new ServerError(`the server's answer, with status ${status}, is ${hint}`, { status })
}
