// A server for this program alone: `mayfly serve --private`. It watches this process and its own
// stdin, so it needs no help to end with them.
/** @import { Socket } from 'node:net' */
import { spawn } from 'node:child_process'
import { once } from 'node:events'

import { ServerError } from './errors.js'

// A pool would boot VMs that a short program never uses. The caller's options override these.
const OPTIONS = ['--pool', '0', '--max-body', '256M']

/**
 * @typedef {object} Address
 * @property {string} url
 * @property {string | undefined} key
 * @property {string | undefined} approverKey
 */

/** @param {AsyncIterable<string>} output */
async function readReport(output) {
  let text = ''
  for await (const piece of output) {
    if ((text += piece).includes('\n')) break
  }
  if (!text.startsWith('{')) {
    throw new ServerError('`mayfly serve --private` did not start: the mayfly on PATH may be '
      + 'older than this client')
  }
  const report = JSON.parse(text)
  if (report.ok) return { url: report.url, key: report.key, approverKey: report.approver_key }
  throw new ServerError(`cannot start mayfly: ${report.error.message}`, { code: report.error.code })
}

export class PrivateServer {
  #child
  #ended
  isRunning = true

  /**
   * @param {readonly string[]} options
   * @param {string} policyLine for `--policy -`
   */
  constructor(options, policyLine = '') {
    // In a session of its own, it does not get the Ctrl-C that a program may survive.
    this.#child = spawn('mayfly', ['serve', '--private', ...OPTIONS, ...options],
                        { stdio: ['pipe', 'pipe', 'ignore'], detached: true })
    this.#ended = once(this.#child, 'exit').catch(() => undefined).then(() => {
      this.isRunning = false
    })
    /** @type {Promise<Address>} */
    this.address = this.#start(policyLine)
  }

  /** @param {string} policyLine */
  async #start(policyLine) {
    await once(this.#child, 'spawn').catch((/** @type {Error} */ error) => {
      throw new ServerError(`cannot start mayfly (${error.message}): put it on PATH, or name a `
        + 'server in MAYFLY_URL', { code: 'not_installed' })
    })
    // If the server has ended, its report says why.
    if (policyLine) this.#child.stdin.on('error', () => undefined).write(policyLine)
    const address = await readReport(this.#child.stdout.setEncoding('utf8'))
    // The server must not keep the program from ending.
    const stdin = /** @type {Socket} */ (this.#child.stdin)
    stdin.unref()
    this.#child.unref()
    return address
  }

  /** Resolves once the server and its sandboxes have gone. */
  async stop() {
    await this.address.catch(() => undefined)
    this.#child.ref()
    this.#child.stdin.destroy()
    await this.#ended
  }
}
