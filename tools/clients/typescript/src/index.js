// index.d.ts documents these.
/** @import * as Api from './api.js' */
import { Client } from './client.js'

export { Client }
export * from './errors.js'

/** @type {Client | undefined} */
let shared
const client = () => shared ??= new Client()

/** @type {Api.Client['run']} */
export const run = async (command, options) => client().run(command, options)
/** @type {Api.Client['stream']} */
export const stream = (command, options) => client().stream(command, options)
/** @type {Api.Client['call']} */
export const call = async (tool, input, options) => client().call(tool, input, options)
/** @type {{create: Api.Client['sandbox']}} */
export const Sandbox = { create: async (options) => client().sandbox(options) }
