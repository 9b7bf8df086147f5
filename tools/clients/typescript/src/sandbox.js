// api.d.ts documents the methods.
/** @import * as Api from './api.js' */
/** @import { Json } from './documents.js' */
/** @import { Connection } from './http.js' */
import { Readable } from 'node:stream'

import { record } from './documents.js'
import { BadRequest, Busy, ServerError } from './errors.js'
import { baseName } from './files.js'
import { pieces, readAll, route } from './http.js'
import {
  checkCommand, complete, prepare, start, Stream, toFields, unlessNotFound,
} from './runs.js'
import { download, fileRequest, upload } from './transfer.js'

const STATUSES_WITH_NO_BODY = [204, 205, 304]

/** @implements {Api.Sandbox} */
export class Sandbox {
  #connection

  /**
   * @param {Connection} connection
   * @param {Json} document
   */
  constructor(connection, document) {
    this.#connection = connection
    /** @type {Api.SandboxInfo} */
    this.info = record(document)
  }

  get id() {
    return this.info.id
  }

  /** @param {(string | number)[]} parts */
  #route(...parts) {
    return route('sandboxes', this.id, ...parts)
  }

  /** @param {(string | number)[]} parts */
  async #get(...parts) {
    return record(await this.#connection.ask({ method: 'GET', path: this.#route(...parts) }))
  }

  /**
   * @param {string} action
   * @param {Json} options
   */
  async #post(action, options = {}, isRepeatable = true) {
    return record(await this.#connection.ask(
      { method: 'POST', path: this.#route(action), json: toFields(options), isRepeatable }))
  }

  async refresh() {
    this.info = await this.#get()
    return this.info
  }

  async kill() {
    await this.#connection.ask({ method: 'DELETE', path: this.#route(), isRepeatable: true })
      .catch(unlessNotFound)
  }

  [Symbol.asyncDispose]() {
    return this.kill()
  }

  /**
   * @param {readonly string[]} command
   * @param {Json} [options]
   */
  #execRequest(command, options) {
    return prepare(this.#connection, this.#route('exec'),
                   { ...options, command: checkCommand(command) })
  }

  /** @type {Api.Sandbox['exec']} */
  async exec(command, options) {
    return complete(this.#connection, await this.#execRequest(command, options))
  }

  /** @type {Api.Sandbox['start']} */
  async start(command, options) {
    return start(this.#connection, await this.#execRequest(command, options))
  }

  /** @type {Api.Sandbox['stream']} */
  stream(command, options) {
    return new Stream(this.#connection,
                      () => this.#execRequest(command, { ...options, stream: true }))
  }

  /** @type {Api.Sandbox['logs']} */
  logs() {
    return this.#get('logs')
  }

  /** @type {Api.Sandbox['followLogs']} */
  followLogs({ signal } = {}) {
    return new Stream(this.#connection, () =>
      ({ method: 'GET', path: this.#route('logs'), query: { follow: true }, signal }))
  }

  /** @type {Api.Sandbox['write']} */
  async write(path, content, { user } = {}) {
    if (typeof content !== 'string' && !(content instanceof Uint8Array)
        && !(Symbol.asyncIterator in Object(content))) {
      throw new TypeError('content is a string, a Uint8Array or a stream')
    }
    await this.#connection.ask({ ...fileRequest('PUT', this.id, path, user), body: content })
  }

  /**
   * @param {string} path
   * @param {{user?: string}} options
   */
  async read(path, { user } = {}) {
    return readAll(await this.#connection.open(fileRequest('GET', this.id, path, user)))
  }

  /** @type {Api.Sandbox['readText']} */
  async readText(path, options) {
    return (await this.read(path, options)).toString()
  }

  /** @type {Api.Sandbox['upload']} */
  upload(source, path, { exclude = [] } = {}) {
    return upload(this.#connection, this.id, source, path ?? baseName(source), exclude)
  }

  /** @type {Api.Sandbox['download']} */
  download(path, target, { exclude = [] } = {}) {
    return download(this.#connection, this.id, path, target, exclude)
  }

  /** @type {Api.Sandbox['allow']} */
  async allow(hosts) {
    this.info = await this.#post('allow', { allow: hosts })
  }

  /** @type {Api.Sandbox['port']} */
  async port(port) {
    // The token stays out of console.log().
    const hidden = { enumerable: false }
    return Object.defineProperties(await this.#get('ports', port), { token: hidden, link: hidden })
  }

  /** @type {Api.Sandbox['request']} */
  async request(port, path = '/', { method = 'GET', headers, body, signal } = {}) {
    if (!path.startsWith('/')) throw new BadRequest('the path must begin with /')
    const { token } = await this.port(port)
    const answer = await this.#connection.sendOnce({
      method, path: path.replace(/[^!-~]+|#/gu, encodeURIComponent), body, signal,
      headers: { ...headers, 'E2b-Sandbox-Id': this.id, 'E2b-Sandbox-Port': String(port),
                 'E2B-Traffic-Access-Token': token },
    })
    const status = answer.statusCode ?? 0
    const isEmpty = STATUSES_WITH_NO_BODY.includes(status)
    if (isEmpty) answer.resume()
    // The body is not decompressed, since the guest could make it any size.
    const content = isEmpty ? null
      : Readable.toWeb(Readable.from(pieces(answer, signal), { objectMode: false }))
    const fields = Object.entries(answer.headers).map(([name, value]) => [name, String(value)])
    return new Response(content, { status, headers: Object.fromEntries(fields) })
  }

  /** @type {Api.Sandbox['extend']} */
  async extend(lifetime) {
    this.info = await this.#post('extend', { lifetime })
  }

  /** @type {Api.Sandbox['pause']} */
  async pause(options) {
    this.info = await this.#post('pause', options)
  }

  /** @type {Api.Sandbox['resume']} */
  async resume(options) {
    this.info = await this.#post('resume', options)
  }

  /** @type {Api.Sandbox['fork']} */
  async fork(count = 1, options) {
    const { sandboxes, errors: [error] } = await this.#post('fork', { ...options, count }, false)
    /** @type {Sandbox[]} */
    const forks = sandboxes.map((/** @type {Json} */ each) => new Sandbox(this.#connection, each))
    if (!error) return forks
    await Promise.all(forks.map((fork) => fork.kill()))
    const Kind = ['quota_exceeded', 'overloaded'].includes(error.code) ? Busy : ServerError
    throw new Kind(`only ${forks.length} of ${count} forks could start: ${error.message}`,
                   { code: error.code })
  }

  /** @type {Api.Sandbox['snapshot']} */
  snapshot(name, options) {
    return this.#post('snapshots', { ...options, name }, false)
  }
}
