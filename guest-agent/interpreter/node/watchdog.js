// A thread of cells.js. When relay.js asks, it stops the code that the main thread is running.
'use strict'
const { Session } = require('node:inspector')
const { Socket } = require('node:net')
const { WATCHDOG_FD } = require('./lines.js')

new Socket({ fd: WATCHDOG_FD }).on('data', () => {
  const session = new Session()
  session.connectToMainThread()
  session.post('Runtime.terminateExecution', () => session.disconnect())
})
