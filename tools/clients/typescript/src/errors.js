// index.d.ts documents these.
/** @import * as Api from './api.js' */

export class MayflyError extends Error {
  /** @type {string | undefined} */
  runId

  /**
   * @param {string} message
   * @param {Api.ErrorDetails} details
   */
  constructor(message, details = {}) {
    super(message)
    this.name = new.target.name
    this.code = details.code
    this.status = details.status
    this.result = details.result
    this.denials = details.denials ?? []
  }
}

export class Denied extends MayflyError {
  /** @returns {Api.Denial} */
  get denial() {
    return this.denials[0] ?? { kind: 'request', target: '', reason: this.message }
  }
}

export class ApprovalDenied extends Denied {}
export class CommandFailed extends MayflyError {}
export class ToolFailed extends CommandFailed {}
export class InvalidInput extends ToolFailed {}
export class BadRequest extends MayflyError {}
export class TooLarge extends BadRequest {}
export class Unauthorized extends MayflyError {}
export class NotFound extends MayflyError {}
export class Conflict extends MayflyError {}
export class Busy extends MayflyError {}
export class ServerError extends MayflyError {}
export class ConnectionFailed extends MayflyError {}
export class UnsafePath extends MayflyError {}
