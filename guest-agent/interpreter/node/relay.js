// Speaks to the host: vmm/sandbox/interpreter.h has the protocol. Its argument is the language.
//
// Cells run in a child process, cells.js. Node cannot redirect its own streams, and nothing that a
// cell prints may pass for a message.
'use strict'
const { spawn } = require('node:child_process')
const { constants } = require('node:os')
const { WATCHDOG_FD, MESSAGES_FD, REQUESTS_FD, onLines, writeMessage } = require('./lines.js')

// After an interrupt, how long a cell may keep the event loop busy before it is stopped by force.
const INTERRUPT_GRACE_MS = 1000

delete process.env.MAYFLY_KERNEL
// Without this option, Node exits when the watchdog has stopped a timer's callback.
const options = ['--no-force-async-hooks-checks', '-e', require.codeToRun('./cells.js')]
const child = spawn(process.execPath, [...options, process.argv[1]],
  { stdio: ['ignore', 'pipe', 'pipe', 'pipe', 'pipe', 'pipe'] })
const waiting = []
let cell = null // Between cells, output is dropped.
let isReady = false
let forceTimer

function send(message) {
  if (cell !== null) writeMessage(1, { ...message, cell })
}

function startNext() {
  if (!isReady || cell !== null || waiting.length === 0) return
  const request = waiting.shift()
  cell = request.cell
  child.stdio[REQUESTS_FD].write(`${JSON.stringify(request)}\n`)
}

function forward(message) {
  if (message.type === 'ready') {
    isReady = true
    cell = 0
  }
  send(message)
  if (message.type === 'ready' || message.type === 'end_of_execution') {
    clearTimeout(forceTimer)
    cell = null
    startNext()
  }
}

// By then the event loop has polled once more, and so has read all that was printed before now.
function afterOutput(action) {
  setImmediate(() => setImmediate(action))
}

for (const type of ['stdout', 'stderr']) {
  child[type].setEncoding('utf8').on('data', (text) => send({ type, text, timestamp: Date.now() * 1e6 }))
}
// If the child cannot start, the host quotes our stderr.
child.stderr.on('data', (text) => isReady || process.stderr.write(text))
// A write fails only if the child has ended, which is handled below.
for (const fd of [REQUESTS_FD, WATCHDOG_FD]) child.stdio[fd].on('error', () => {})
onLines(child.stdio[MESSAGES_FD], (message) => afterOutput(() => forward(message)))
onLines(process.stdin, (request) => {
  waiting.push(request)
  startNext()
})
process.stdin.on('end', () => child.kill('SIGKILL'))

// The child is in this process group, so it gets the signal too.
process.on('SIGINT', () => {
  clearTimeout(forceTimer)
  if (cell !== null) forceTimer = setTimeout(() => child.stdio[WATCHDOG_FD].write('!'), INTERRUPT_GRACE_MS)
})
child.on('exit', (status, signal) => afterOutput(() => process.exit(status ?? 128 + constants.signals[signal])))
