/**
 * Runs untrusted code in microVMs, through mayfly's native HTTP API.
 *
 * The functions here, and Sandbox.create(), use the server at $MAYFLY_URL. Without that they start
 * a private one, which ends with the program.
 */
import type * as Api from './api.js'

export type * from './api.js'

export type Client = Api.Client
export const Client: new (options?: Api.ClientOptions) => Api.Client
export type Sandbox = Api.Sandbox
export const Sandbox: { create: Api.Client['sandbox'] }
export const run: Api.Client['run']
export const stream: Api.Client['stream']
export const call: Api.Client['call']

export class MayflyError extends Error {
  constructor(message: string, details?: Api.ErrorDetails)
  /** The API's name for the cause, such as "denied". */
  code: string | undefined
  /** The HTTP status. */
  status: number | undefined
  result: Api.Result | undefined
  denials: Api.Denial[]
  /** Set if a run had been accepted. Client.getRun() may still find its result. */
  runId: string | undefined
}
/** The policy does not grant it, or this key may not do it. */
export class Denied extends MayflyError {
  /** Where the server gives only a reason, the kind is "request". */
  readonly denial: Api.Denial
}
/** The call needed approval, which was refused or did not come in time. */
export class ApprovalDenied extends Denied {}
/** The result is not `ok`. */
export class CommandFailed extends MayflyError {}
/** A tool failed, or its input or output did not match its schema. */
export class ToolFailed extends CommandFailed {}
/** The input did not match the tool's schema, so nothing ran. */
export class InvalidInput extends ToolFailed {}
/** An option or a path cannot be used. */
export class BadRequest extends MayflyError {}
/** The request is over a limit, which the message names. */
export class TooLarge extends BadRequest {}
/** The key is missing, wrong, revoked or expired. */
export class Unauthorized extends MayflyError {}
/** There is no such thing, or it has ended or expired. */
export class NotFound extends MayflyError {}
/** A name or a volume is in use, or the sandbox is paused. */
export class Conflict extends MayflyError {}
/** The server is full or stopping, or the key is at a quota. Nothing ran. */
export class Busy extends MayflyError {}
/** The server failed, could not be started, or gave an answer that is not mayfly's. */
export class ServerError extends MayflyError {}
/** The server cannot be reached, or its answer broke off. A command may have run. */
export class ConnectionFailed extends MayflyError {}
/** Saving a file would have led out of the folder, or through a link. */
export class UnsafePath extends MayflyError {}
