// api.d.ts documents the methods.
/** @import * as Api from './api.js' */
/** @import { Json } from './documents.js' */
/** @import { Request } from './http.js' */
import { record } from './documents.js'
import { Connection, route } from './http.js'
import {
  answerApproval, checkCommand, cleanUp, complete, listApprovals, prepare, Run, start, Stream,
} from './runs.js'
import { Sandbox } from './sandbox.js'
import { receiveFile, sendFile } from './transfer.js'

const OPTIONS = ['url', 'key', 'policy', 'serverOptions', 'allow', 'secret', 'approverKey', 'node',
                 'retries', 'ca']

/** @implements {Api.Client} */
export class Client {
  #connection
  /** @type {Pick<Api.ClientOptions, 'allow' | 'secret'>} */
  #egress
  /** @type {string | undefined} */
  #task

  /**
   * @param {Api.ClientOptions} options
   * @param {Client} [viewed] for task()
   */
  constructor(options = {}, viewed) {
    // A misspelt `policy` would otherwise give a server with none.
    if (Object.keys(options).some((name) => !OPTIONS.includes(name))) {
      throw new TypeError(`a client takes an object with any of: ${OPTIONS.join(', ')}`)
    }
    /** @type {Connection} */
    const connection = viewed ? viewed.#connection : new Connection(options)
    this.#connection = connection
    this.#egress = viewed ? viewed.#egress : { allow: options.allow, secret: options.secret }
  }

  async close() {
    if (!this.#task) await this.#connection.close()
  }

  [Symbol.asyncDispose]() {
    return this.close()
  }

  /** @type {Api.Client['task']} */
  task(id) {
    if (!id) throw new TypeError('a task\'s id cannot be empty')
    const view = new Client({}, this)
    view.#task = this.#inTask({ task: id }).task
    return view
  }

  /**
   * @param {Json} options
   * @returns {Json}
   */
  #inTask(options = {}) {
    if (this.#task && (options.task ?? this.#task) !== this.#task) {
      throw new TypeError(`this client is for the task ${JSON.stringify(this.#task)}`)
    }
    return { ...options, task: this.#task ?? options.task }
  }

  /**
   * @param {string} method
   * @param {string[]} parts
   * @param {Partial<Request>} [rest]
   */
  async #ask(method, parts, rest) {
    return this.#connection.ask({ method, path: route(...parts), ...rest })
  }

  /**
   * @param {string} name
   * @param {Json} [query]
   */
  async #list(name, query) {
    return (await this.#ask('GET', [name], { query }))[name].map(record)
  }

  /**
   * @param {string} path
   * @param {Json} options
   */
  #newMachine(path, options) {
    const { allow = this.#egress.allow, secret = this.#egress.secret } = options
    return prepare(this.#connection, path, { ...this.#inTask(options), allow, secret })
  }

  /**
   * @param {readonly string[]} command
   * @param {Json} [options]
   */
  #runRequest(command, options) {
    return this.#newMachine(route('run'), { ...options, command: checkCommand(command) })
  }

  /**
   * @param {string} tool
   * @param {unknown} input
   * @param {Json} [options]
   */
  #callRequest(tool, input, options) {
    return prepare(this.#connection, route('tools', tool), { ...this.#inTask(options), input })
  }

  /** @type {Api.Client['run']} */
  async run(command, { onApproval, ...options } = {}) {
    return complete(this.#connection, await this.#runRequest(command, options), onApproval)
  }

  /** @type {Api.Client['start']} */
  async start(command, options) {
    return start(this.#connection, await this.#runRequest(command, options))
  }

  /** @type {Api.Client['stream']} */
  stream(command, options) {
    return new Stream(this.#connection,
                      () => this.#runRequest(command, { ...options, stream: true }))
  }

  /** @type {Api.Client['call']} */
  async call(tool, input, { onApproval, ...options } = {}) {
    return complete(this.#connection, await this.#callRequest(tool, input, options), onApproval)
  }

  /** @type {Api.Client['startCall']} */
  async startCall(tool, input, options) {
    return start(this.#connection, await this.#callRequest(tool, input, options))
  }

  /** @type {Api.Client['tools']} */
  tools() {
    return this.#list('tools')
  }

  /** @type {Api.Client['runs']} */
  runs() {
    return this.#list('runs')
  }

  /** @type {Api.Client['getRun']} */
  async getRun(id) {
    return new Run(this.#connection, await this.#ask('GET', ['runs', id]))
  }

  async approvals() {
    const all = await listApprovals(this.#connection)
    return all.filter((each) => !this.#task || each.task === this.#task)
  }

  /** @type {Api.Client['approve']} */
  approve(id, reason) {
    return answerApproval(this.#connection, id, true, reason)
  }

  /** @type {Api.Client['deny']} */
  deny(id, reason) {
    return answerApproval(this.#connection, id, false, reason)
  }

  /** @type {Api.Client['sandbox']} */
  async sandbox({ snapshot, ...options } = {}) {
    const request = await this.#newMachine(route('sandboxes'), { from: snapshot, ...options })
    request.signal?.throwIfAborted()
    try {
      return new Sandbox(this.#connection, await this.#connection.ask(request))
    } catch (error) {
      // The server keeps it for a retry, which is the only way to learn its id.
      const made = request.isRepeatable && request.signal?.aborted
        && await cleanUp(this.#connection, request)
      if (made) {
        await cleanUp(this.#connection, { method: 'DELETE', path: route('sandboxes', made.id) })
      }
      throw error
    }
  }

  /** @type {Api.Client['getSandbox']} */
  async getSandbox(id) {
    return new Sandbox(this.#connection, await this.#ask('GET', ['sandboxes', id]))
  }

  /** @type {Api.Client['sandboxes']} */
  async sandboxes(filter) {
    return this.#list('sandboxes', this.#inTask(filter))
  }

  /** @type {Api.Client['snapshots']} */
  async snapshots(filter) {
    return this.#list('snapshots', this.#inTask(filter))
  }

  /** @type {Api.Client['removeSnapshot']} */
  async removeSnapshot(id) {
    await this.#ask('DELETE', ['snapshots', id])
  }

  /** @type {Api.Client['createVolume']} */
  async createVolume(name, size) {
    return record(await this.#ask('POST', ['volumes'], { json: { name, size } }))
  }

  /** @type {Api.Client['volumes']} */
  volumes() {
    return this.#list('volumes')
  }

  /** @type {Api.Client['removeVolume']} */
  async removeVolume(name) {
    await this.#ask('DELETE', ['volumes', name])
  }

  /** @type {Api.Client['exportVolume']} */
  async exportVolume(name, archive) {
    const path = route('volumes', name, 'export')
    await receiveFile(this.#connection, { method: 'GET', path }, archive)
  }

  /** @type {Api.Client['importVolume']} */
  async importVolume(name, archive, { overwrite } = {}) {
    const request = { method: 'POST', path: route('volumes', name, 'import'), query: { overwrite } }
    return record(await sendFile(this.#connection, request, archive))
  }

  /** @type {Api.Client['auditPage']} */
  async auditPage(filter) {
    return record(await this.#ask('GET', ['audit'], { query: this.#inTask(filter) }))
  }

  /** @param {Api.AuditFilter} filter */
  async* audit(filter = {}) {
    for (let more = true; more;) {
      const page = await this.auditPage(filter)
      yield* page.records
      more = page.more
      filter = { ...filter, cursor: page.next }
    }
  }
}
