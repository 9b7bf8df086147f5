// Evaluates code as a browser's console does: it may await, and may declare a name again.
// V8 offers that mode only through its inspector, which opens no port for this.
'use strict'
const { Session } = require('node:inspector')

const RECEIVER = 'mayfly.receive'
const session = new Session()
session.connect()

// Only for a method that answers at once.
function call(method, parameters) {
  let answer
  session.post(method, parameters, (error, result) => (answer = { error, result }))
  if (answer.error) throw answer.error
  return answer.result
}

let received
globalThis[Symbol.for(RECEIVER)] = (value) => (received = value)
const receiver = call('Runtime.evaluate', { expression: `globalThis[Symbol.for('${RECEIVER}')]` }).result.objectId
delete globalThis[Symbol.for(RECEIVER)]

// The inspector answers with a description of a value. This gets the value itself.
function valueOf({ objectId, unserializableValue, value }) {
  call('Runtime.callFunctionOn', {
    objectId: receiver,
    functionDeclaration: 'function (value) { this(value) }',
    arguments: [{ objectId, unserializableValue, value }],
  })
  return received
}

exports.evaluate = (code, name) => new Promise((resolve, reject) => {
  const expression = `${code}\n//# sourceURL=${name}`
  session.post('Runtime.evaluate', { expression, replMode: true, objectGroup: name }, (error, answer) => {
    // If the watchdog has stopped the code, the handler of SIGINT is about to end the cell.
    if (error) return /terminated/.test(error.message) || reject(error)
    const failure = answer.exceptionDetails
    const value = valueOf(failure ? failure.exception : answer.result)
    call('Runtime.releaseObjectGroup', { objectGroup: name })
    return failure ? reject(value) : resolve(value)
  })
})

// The offset of the first syntax error, or -1. Nothing is run.
exports.findSyntaxError = (code) => {
  // While it is enabled, the inspector also describes all that cells log.
  call('Runtime.enable')
  const expression = `(async function () {\n${code}\n})`
  const failure = call('Runtime.compileScript', { expression, sourceURL: '', persistScript: false }).exceptionDetails
  call('Runtime.disable')
  if (!failure) return -1
  const before = code.split(/(?<=\n|\r(?!\n)|[\u2028\u2029])/, Math.max(failure.lineNumber - 1, 0))
  return before.join('').length + failure.columnNumber
}
