// Runs the cells that relay.js sends, in this process's global scope.
'use strict'
const { createRequire } = require('node:module')
const { Socket } = require('node:net')
const { inspect } = require('node:util')
const { Worker } = require('node:worker_threads')
const { evaluate } = require('./evaluate.js')
const { MESSAGES_FD, REQUESTS_FD, onLines, writeMessage } = require('./lines.js')
const { toScript } = require('./modules.js')
const { FORMATS, describeError, describeValue } = require('./results.js')

const [language] = process.argv.splice(1)
const sessionEnv = { ...process.env }
const send = (message) => writeMessage(MESSAGES_FD, message)
let count = 0
let abandon = null // Ends the running cell with an error.

function joinSession(request) {
  for (const each of request.session_env) {
    const [, name, value] = /^([^=]*)=(.*)$/s.exec(each)
    if (sessionEnv[name] !== value) process.env[name] = sessionEnv[name] = value
  }
}

// Returns a function that undoes it.
function setVariables(env) {
  const before = Object.keys(env).map((name) => [name, process.env[name]])
  Object.assign(process.env, env)
  return () => {
    for (const [name, value] of before) {
      if (value === undefined) delete process.env[name]
      else process.env[name] = value
    }
  }
}

async function run(request, compile) {
  const code = request.code.replace(/^\ufeff/, '')
  joinSession(request)
  const restore = setVariables(request.env ?? {})
  if (code.trim()) count++
  send({ type: 'number_of_executions', execution_count: count })
  try {
    // A promise that ends the cell is awaited. The code starts in a turn of its own, so that the
    // watchdog stops nothing but it.
    const value = await new Promise((resolve, reject) => {
      const script = toScript(compile(code), language === 'javascript')
      abandon = reject
      setImmediate(() => evaluate(script, `cell-${count}`).then(resolve, reject))
    })
    if (value !== undefined) send({ type: 'result', ...describeValue(value), is_main_result: true })
  } catch (error) {
    send({ type: 'error', ...describeError(error) })
  }
  abandon = null
  restore()
  send({ type: 'end_of_execution' })
}

function defineGlobals() {
  const show = (result) => send({ type: 'result', ...result, is_main_result: false })
  const display = (...values) => values.forEach((value) => show(describeValue(value)))
  for (const [format, encoding] of Object.entries(FORMATS)) {
    display[format] = (content) =>
      show({ [format]: typeof content === 'string' ? content : Buffer.from(content).toString(encoding) })
  }
  Object.assign(globalThis, { display, require: createRequire(`${process.cwd()}/`) })
}

function serve(compile) {
  // Otherwise fork() and new Worker() would run this program again.
  process.execArgv = []
  delete process._eval
  new Worker(require.codeToRun('./watchdog.js'), { eval: true, execArgv: [] }).unref()
  // Output must have been written before the message that ends its cell.
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true)
  defineGlobals()
  process.on('SIGINT', () => abandon?.({ name: 'KeyboardInterrupt', message: '', stack: 'KeyboardInterrupt' }))
  // An error in a callback fails the cell that is running, and does not end the process.
  process.on('uncaughtException', (error) => (abandon ? abandon(error) : process.stderr.write(`${inspect(error)}\n`)))
  const requests = new Socket({ fd: REQUESTS_FD }).on('end', () => process.exit())
  onLines(requests, (request) => run(request, compile))
}

try {
  serve(language === 'typescript' ? require('./typescript.js').findCompiler() : (code) => code)
  send({ type: 'ready', cwd: process.cwd() })
} catch (error) {
  send({ type: 'ready', failure: error.message })
}
