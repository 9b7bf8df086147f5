// Never run. tsc checks here that the JavaScript matches index.d.ts, and that users' mistakes show.
import * as implementation from './src/implementation.js'
import * as mayfly from './src/index.js'

export const declared: typeof mayfly = implementation

export async function use(client: mayfly.Client): Promise<number> {
  await using box = await mayfly.Sandbox.create({ lifetime: '5m' })
  // @ts-expect-error A command is an array.
  await box.exec('ls')
  // @ts-expect-error A command cannot change its VM.
  await box.exec(['ls'], { memory: '1G' })
  return (await client.call<{ total: number }>('read-invoice')).output.total
}
