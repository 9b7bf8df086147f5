// The guest's end of the code interpreter, for JavaScript and TypeScript. It needs only Node 18.
//
// It is not installed in the image: the build joins these files into one text, which the host
// passes in a variable. This file comes first, and lets the others require one another.
'use strict'

// Each of `files` is a file's name, a newline and its text. `main` names the one to run.
function start(files, main = './relay.js') {
  const sources = new Map(files.map((file) => [`./${file.slice(0, file.indexOf('\n'))}`, file]))
  const modules = new Map()
  const builtIn = require
  // A cell may declare a global of the same name as one of these.
  const contextExtensions = [{ Buffer, JSON, Promise, process, setImmediate }]

  function load(name) {
    if (!sources.has(name)) return builtIn(name)
    if (!modules.has(name)) {
      const text = sources.get(name).replace(/.*\n/, '')
      modules.set(name, {})
      const options = { filename: `mayfly:${name}`, contextExtensions }
      builtIn('node:vm').compileFunction(text, ['exports', 'require'], options)(modules.get(name), load)
    }
    return modules.get(name)
  }

  // For a file that starts another process or thread: the code that runs `name` there.
  load.codeToRun = (name) => `(${start})(${JSON.stringify(files)}, ${JSON.stringify(name)})`
  // import() works only in code that Node itself has compiled, as it has this.
  load.importModule = (source, options) => import(source, options)
  load(main)
}
