// The messages for a cell's values and errors.
'use strict'
const { inspect } = require('node:util')

// The host refuses very deep nesting.
const DEPTH_MAX = 50
const INTERNAL_FRAME = /^\s+at .*\b(mayfly:|node:inspector|node:internal\/timers|\[eval\]|new Promise \(<anonymous>)/

// What `display` can show, and how bytes become that format's text.
exports.FORMATS = {
  html: 'utf8', markdown: 'utf8', svg: 'utf8', latex: 'utf8', png: 'base64', jpeg: 'base64', pdf: 'base64',
}

// Whether JSON holds the value with nothing lost.
function isPlainData(value, parents = []) {
  if (value === null || ['string', 'boolean'].includes(typeof value)) return true
  if (typeof value !== 'object') return Number.isFinite(value)
  if (parents.length >= DEPTH_MAX || parents.includes(value)) return false
  const within = [...parents, value]
  if (Array.isArray(value)) return value.findIndex((item) => !isPlainData(item, within)) < 0
  return [Object.prototype, null].includes(Object.getPrototypeOf(value)) &&
    Object.entries(value).every(([key, item]) => !/[\0\p{Surrogate}]/u.test(key) && isPlainData(item, within))
}

exports.describeValue = (value) => {
  if (typeof value === 'string') return { text: value }
  const hasJson = value !== null && typeof value === 'object' && isPlainData(value)
  return { text: inspect(value), json: hasJson ? value : undefined }
}

// JavaScript can throw any value.
exports.describeError = (error) => {
  if (typeof error?.message !== 'string') {
    const value = typeof error === 'string' ? error : inspect(error)
    return { name: 'Error', value, traceback: `Uncaught ${value}` }
  }
  const lines = (typeof error.stack === 'string' ? error.stack : inspect(error)).split('\n')
  return {
    name: typeof error.name === 'string' ? error.name : 'Error',
    value: error.message,
    traceback: lines.filter((line) => !INTERNAL_FRAME.test(line)).join('\n'),
  }
}
