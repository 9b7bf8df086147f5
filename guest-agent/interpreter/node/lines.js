// Messages as lines of JSON, and the descriptors on which relay.js reaches cells.js.
'use strict'
const { writeSync } = require('node:fs')

exports.REQUESTS_FD = 3
exports.MESSAGES_FD = 4
exports.WATCHDOG_FD = 5

exports.onLines = (stream, take) => {
  let partial = ''
  stream.setEncoding('utf8').on('data', (text) => {
    const lines = text.split('\n')
    lines[0] = partial + lines[0]
    partial = lines.pop()
    for (const line of lines) take(JSON.parse(line))
  })
}

// The host refuses half of a surrogate pair.
const wellFormed = (_, value) => (typeof value === 'string' ? value.replace(/\p{Surrogate}/gu, '\ufffd') : value)

// Blocks until all is written.
exports.writeMessage = (fd, message) => {
  const line = Buffer.from(`${JSON.stringify(message, wellFormed)}\n`)
  for (let written = 0; written < line.length;) written += writeSync(fd, line, written)
}
