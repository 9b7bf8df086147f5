// Turns TypeScript into JavaScript. Types are removed, not checked.
'use strict'
const Module = require('node:module')
const { dirname } = require('node:path')

function withNode(code) {
  // Node warns that this is experimental, which is of no use to the cell's reader.
  const { emitWarning } = process
  process.emitWarning = () => {}
  try {
    return Module.stripTypeScriptTypes(code)
  } catch (error) {
    // Removing types keeps line numbers, but an enum or a namespace needs more.
    if (error.code !== 'ERR_UNSUPPORTED_TYPESCRIPT_SYNTAX') throw error
    return Module.stripTypeScriptTypes(code, { mode: 'transform' })
  } finally {
    process.emitWarning = emitWarning
  }
}

function withPackage(typescript, code) {
  // An import must stay even if only a later cell uses it. The option was renamed in version 5.
  const keepImports = parseInt(typescript.version) < 5 ? 'preserveValueImports' : 'verbatimModuleSyntax'
  const compilerOptions = { target: 'es2022', module: 'esnext', alwaysStrict: false, [keepImports]: true }
  const { outputText, diagnostics } = typescript.transpileModule(code, { compilerOptions, reportDiagnostics: true })
  const fault = diagnostics.find((each) => each.file)
  if (fault) throw new SyntaxError(typescript.flattenDiagnosticMessageText(fault.messageText, '\n'))
  return outputText
}

// Looks in the working directory's packages, in those of `npm install -g`, and in Debian's.
function findPackage() {
  const load = Module.createRequire(`${process.cwd()}/`)
  const global = `${dirname(process.execPath)}/../lib/node_modules`
  for (const folder of ['', `${global}/`, '/usr/local/lib/node_modules/', '/usr/share/nodejs/']) {
    try {
      return load(`${folder}typescript`)
    } catch (error) {
      if (error.code !== 'MODULE_NOT_FOUND') throw error
    }
  }
  throw new Error(`that takes Node 22.14 or npm's typescript package, and it has only Node ${process.versions.node}`)
}

exports.findCompiler = () => {
  if (Module.stripTypeScriptTypes) return withNode
  const typescript = findPackage()
  return (code) => withPackage(typescript, code)
}
