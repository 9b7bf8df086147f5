// A cell is a script, which cannot use `import` or `export`. This rewrites them. V8's parser says
// which of those words are code, so strings and comments stay as they are.
'use strict'
const { findSyntaxError } = require('./evaluate.js')

const COMMENT = String.raw`//.*|/\*[^]*?\*/`
const STRING = String.raw`"[^"\n]*"|'[^'\n]*'`
const IMPORT = new RegExp(String.raw`^import\b\s*(?:(?<names>(?:\{[^}]*\}|[^'"{;])+?)\bfrom\s*)?` +
  String.raw`(?<source>${STRING})(?:\s*(?<keyword>with|assert)\s*(?<attributes>\{[^}]*\}))?`)
// Nothing can import from a cell, so an export is only a declaration.
const EXPORT = /^export\s*(\{[^}]*\}|default\b|(?=\w))/
const DYNAMIC_IMPORT = /(?<![\w$.#])import(?=\s*\()/g

async function importModule(source, options, wanted = []) {
  const module = await require.importModule(source, options)
  const missing = wanted.find((name) => !(name in module))
  if (missing) throw new SyntaxError(`The module '${source}' has no export named '${missing}'`)
  return module
}
Object.defineProperty(globalThis, '__import', { value: importModule })

// Pairs of an exported name and a variable. The name "*" stands for the whole module.
function readBindings(names) {
  const [, outside, inside = ''] = /^([^{]*)(?:\{([^}]*))?/.exec(names.replace(new RegExp(COMMENT, 'g'), ' '))
  const split = (list) => list.split(',').map((each) => each.trim()).filter(Boolean)
    .map((each) => each.split(/(?<=[\s*])as\s/).map((word) => word.trim()))
  return [
    ...split(outside).map(([name, alias]) => (alias ? [name, alias] : ['default', name])),
    ...split(inside).map(([name, alias]) => [name.replace(/^['"]|['"]$/g, ''), alias ?? name]),
  ]
}

function rewriteImport({ names = '', source, keyword, attributes }, checksNames) {
  const bindings = readBindings(names)
  const named = bindings.filter(([name]) => name !== '*')
  const wanted = JSON.stringify(checksNames ? named.map(([name]) => name) : [])
  const options = attributes ? `{ ${keyword}: ${attributes.replace(/\n/g, ' ')} }` : 'undefined'
  const load = `await __import(${source}, ${options}, ${wanted})`
  const pattern = named.map(([name, variable]) => `${JSON.stringify(name)}: ${variable}`).join(', ')
  const whole = bindings.filter(([name]) => name === '*').map(([, variable]) => `, ${variable} = ${load}`)
  return `const { ${pattern} } = ${load}${whole};`
}

// The word is an import() if an expression can take its place, and a stray character cannot.
function rewriteDynamicImport(word, at, code) {
  const parsesWith = (text) => findSyntaxError(code.slice(0, at) + text + code.slice(at + word.length)) < 0
  return !parsesWith('@') && parsesWith('a.b') ? '__import' : word
}

// `checksNames` is false for TypeScript, where an imported name may be that of a type.
exports.toScript = (code, checksNames) => {
  // As in a console, braces around the whole cell make an object rather than a block.
  if (/^\s*\{/.test(code) && /\}\s*$/.test(code) && findSyntaxError(`(${code})`) < 0) return `(${code})`
  while (/\b(import|export)\b/.test(code)) {
    const at = findSyntaxError(code)
    const rest = at < 0 ? '' : code.slice(at)
    const found = IMPORT.exec(rest) ?? EXPORT.exec(rest)
    if (!found) break
    const replacement = found.groups ? rewriteImport(found.groups, checksNames) : ';'
    // Later lines keep their numbers.
    code = code.slice(0, at) + replacement + found[0].replace(/[^\n]/g, '') + rest.slice(found[0].length)
  }
  return code.replace(DYNAMIC_IMPORT, rewriteDynamicImport)
}
