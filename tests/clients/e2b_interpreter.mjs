// Scenarios for the code interpreter's SDK.
import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'
import { patient, shared, until } from './e2b_support.mjs'

const sandbox = shared(() => Sandbox.create(patient))
const cell = async (code, options) => (await sandbox()).runCode(code, { ...patient, ...options })
const text = async (code, options) => {
  const execution = await cell(code, options)
  assert.equal(execution.error, undefined)
  return execution.text
}

export async function test_cells_keep_their_state() {
  const first = await cell('x = 20\ndef double(n): return 2 * n')
  assert.deepEqual([first.results, first.executionCount], [[], 1])
  const second = await cell('import os, sys\nprint("é")\nos.system("echo child")\nprint("bad", file=sys.stderr)\ndouble(x) + 2')
  assert.deepEqual([second.text, second.logs.stdout.join(''), second.logs.stderr.join(''), second.executionCount],
    ['42', 'é\nchild\n', 'bad\n', 2])
  assert.equal(await text('os.environ["ONCE"]', { envs: { ONCE: 'set' } }), 'set')
  assert.equal(await text('"ONCE" in os.environ, os.getcwd()'), "(False, '/home/user')")
  assert.equal(await text('x;'), undefined)
}

export async function test_results_and_errors() {
  const { results } = await cell(`class Rich:
    def _repr_html_(self): return "<b>x</b>"
    def _repr_png_(self): return b"png"
display(Rich())
{"a": [1, None]}`)
  assert.deepEqual([results[0].html, results[0].png, results[0].isMainResult, results[1].json],
    ['<b>x</b>', 'cG5n', false, { a: [1, null] }])
  assert.equal(await text('[float("nan"), "\\udc80"][1]'), '\ufffd')
  assert.deepEqual((await cell('[1.234e-12, 2 ** 70]')).results[0].json, [1.234e-12, 2 ** 70])
  for (const code of ['[10 ** 400]', '{1: "a", "1": "b"}', '{chr(0): 1}', 'eval("[" * 70 + "]" * 70)']) {
    const [result] = (await cell(code)).results
    assert.ok(result.text && result.json === undefined, code)
  }
  const { error } = await cell('def fail():\n    return 1 / 0\nfail()')
  assert.deepEqual([error.name, error.value], ['ZeroDivisionError', 'division by zero'])
  assert.match(error.traceback, /Traceback[^]*Cell In ?\[\d+\], line 3[^]*return 1 \/ 0/)
  assert.equal((await cell('1 +')).error.name, 'SyntaxError')
  assert.equal((await cell('input()')).error.name, 'StdinNotImplementedError')
  assert.equal((await cell('raise SystemExit(1)')).error.name, 'SystemExit')
  const forged = '{"type": "end_of_execution"}'
  assert.equal((await cell(`print('${forged}')`)).logs.stdout.join(''), `${forged}\n`)
  await assert.rejects(cell('1', { language: 'r' }), /400.*cannot run r cells.*Jupyter kernel/)
}

export async function test_notebook_syntax() {
  const execution = await cell('%matplotlib inline\r\nif True:\r\n    !echo shell\r\n"""\r\n!kept"""')
  assert.deepEqual([execution.logs.stdout.join(''), execution.text], ['shell\n', '\n!kept'])
  assert.equal(await text('async def answer(): return 7\nawait answer()'), '7')
  assert.equal(await text('    found = !echo a; echo b\n    found.s'), 'a b')
  assert.deepEqual((await cell('%%bash\necho $((6 * 7))')).logs.stdout, ['42\n'])
}

export async function test_languages() {
  await text('n=6', { language: 'bash' })
  assert.deepEqual((await cell('echo $((n * M))', { language: 'bash', envs: { M: '7' } })).logs.stdout, ['42\n'])
  await assert.rejects(cell('1', { language: 'js' }), /400.*cannot run javascript cells.*node/)
}

export async function test_a_timeout_interrupts_the_cell() {
  await text('kept = 1')
  await assert.rejects(cell('while True: print("noise"); __import__("time").sleep(0.05)', { timeoutMs: 2000 }),
    { name: 'TimeoutError' })
  const next = await cell('kept')
  assert.deepEqual([next.text, next.logs.stdout], ['1', []])
}

export async function test_contexts() {
  const box = await sandbox()
  const context = await box.createCodeContext({ cwd: '/tmp' })
  assert.deepEqual((await box.listCodeContexts()).map(({ cwd }) => cwd).at(-1), '/tmp')
  assert.equal(await text('own = 1; import os; os.getcwd()', { context }), '/tmp')
  assert.equal((await cell('own')).error.name, 'NameError')

  let started = false
  const stuck = cell('print(1)\nwhile True: pass', { context, onStdout: () => (started = true) })
  await until(() => started)
  await box.restartCodeContext(context)
  assert.match((await stuck).error.value, /killed by signal 9, and its variables are lost/)
  assert.equal((await cell('own', { context })).error.name, 'NameError')
  await box.removeCodeContext(context)
  await assert.rejects(cell('1', { context }), { name: 'NotFoundError' })
  await assert.rejects(box.createCodeContext({ cwd: '/nowhere' }), /400.*\/nowhere/)
  assert.deepEqual((await box.listCodeContexts()).map(({ language }) => language),
    ['python', 'bash', 'javascript', 'typescript'])
}

// This one needs the data image.
export async function charts() {
  const shown = await cell('import matplotlib.pyplot as plt\nplt.plot([1, 4, 9])\nplt.show()\nplt.bar("a", 1);')
  assert.equal(shown.error, undefined)
  assert.deepEqual(shown.results.map(({ png }) => Buffer.from(png, 'base64').toString('latin1', 1, 4)), ['PNG', 'PNG'])
  assert.deepEqual(shown.results[0].chart.elements[0].points, [[0, 1], [1, 4], [2, 9]])
  assert.deepEqual(shown.results[1].chart.elements, [{ label: 'a', group: 'Group 0', value: 1 }])
  assert.notEqual(shown.results[0].png, shown.results[1].png)
  assert.equal((await cell('figure, axes = plt.subplots()\nfigure')).results.length, 1)
  const [table] = (await cell('import pandas\npandas.DataFrame({"n": [1, 2]})')).results
  assert.match(table.html, /<table/)
  assert.deepEqual(table.data, { n: [1, 2] })
  const [exact] = (await cell(`from decimal import Decimal
pandas.concat([pandas.DataFrame({
    "x": [1.234e-12, 0.123456789012345, float("nan")],
    "big": pandas.Series([2 ** 70, 10 ** 30, None], dtype=object),
    "money": [Decimal("0.1"), Decimal("0.12345678901234567890123"), Decimal("3")],
    "at": pandas.to_datetime([1000000000, 1000000001, None]),
    "nested": [[1e-20], {"a": 1e-20}, None],
}), pandas.DataFrame({"x": [1, 2, 3]})], axis=1)`)).results
  assert.deepEqual(exact.data, {
    x: [1.234e-12, 0.123456789012345, null],
    big: [2 ** 70, 1e30, null],
    money: [0.1, '0.12345678901234567890123', 3],
    at: ['1970-01-01T00:00:01.000', '1970-01-01T00:00:01.000000001', null],
    nested: [[1e-20], { a: 1e-20 }, null],
    'x.1': [1, 2, 3],
  })
  return shown.results[0].png
}

// This one needs the kvm engine, and a policy that grants snapshots.
export async function copies() {
  const box = await sandbox()
  const draw = async (each) => (await each.runCode('import numpy; f"{n} {numpy.random.random()}"', patient)).text
  await text('n = 1')
  assert.deepEqual([await box.pause(patient), await box.pause(patient), (await box.getInfo()).state], [true, false, 'paused'])
  await box.connect(patient)
  const [fork] = await box.fork(patient)
  const { snapshotId } = await box.createSnapshot(patient)
  assert.deepEqual((await box.listSnapshots().nextItems()).map((each) => each.snapshotId), [snapshotId])
  const copy = await Sandbox.create(snapshotId, patient)
  assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false])
  const fresh = await Sandbox.create(patient)
  await fresh.runCode('n = 1', patient)
  const draws = [await draw(box), await draw(fork), await draw(copy), await draw(fresh)]
  assert.ok(draws.every((each) => each.startsWith('1 0.')) && new Set(draws).size === 4, String(draws))
}
