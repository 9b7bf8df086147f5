// The client's interface. The JavaScript beside it takes its types from here, and tsc checks it
// against them, so the package installs from its folder with no build.
/// <reference lib="esnext.disposable" />

/** Seconds (not milliseconds), or such as "500ms" or "1h30m". */
export type Duration = number | string
/** Bytes, or such as "512M". */
export type Size = number | string
/**
 * Paths on this machine, which keep their base names. Or by path in the guest: text, bytes, or
 * `{from}`, a path on this machine.
 */
export type Files = readonly string[] | Record<string, string | Uint8Array | { from: string }>

export interface ClientOptions {
  /** http://HOST:PORT, https://HOST or unix:PATH. By default $MAYFLY_URL, or a private server. */
  url?: string | undefined
  /** By default $MAYFLY_API_KEY. */
  key?: string | undefined
  /**
   * A policy's file, or what it would hold. With this or `serverOptions`, the client starts a
   * private server.
   */
  policy?: string | Readonly<Record<string, unknown>>
  serverOptions?: readonly string[]
  /** The egress of each run and sandbox that names none. */
  allow?: readonly string[]
  secret?: readonly string[]
  /** The key that answers approvals. */
  approverKey?: string
  /** One of a cluster's nodes. */
  node?: string
  retries?: number
  /** The roots to trust for HTTPS, in PEM. */
  ca?: string
}

export interface Abortable {
  signal?: AbortSignal | undefined
}

// The options of requests are the API's fields, which docs/serve.md and docs/api.md list.

interface InputOptions extends Abortable {
  files?: Files
  idempotencyKey?: string
}

interface MachineOptions {
  memory?: Size
  disk?: Size
  cpus?: number
  cpuTime?: Duration
  allow?: readonly string[]
  secret?: readonly string[]
  engine?: string
  cold?: boolean
  task?: string
  labels?: Record<string, string>
}

interface EnvironmentOptions {
  env?: Record<string, string>
  workdir?: string
  user?: string
  exclude?: readonly string[]
}

interface DiskOptions {
  image?: string
  volumes?: readonly string[]
}

interface ProcessOptions extends InputOptions {
  timeout?: Duration
  maxOutput?: Size
  collect?: readonly string[]
  webhook?: string
}

interface CommandOptions extends ProcessOptions, EnvironmentOptions {
  stdin?: string | Uint8Array
  tty?: boolean
  changes?: string
}

export interface CallOptions extends ProcessOptions, MachineOptions {
  dryRun?: boolean
}

export interface RunOptions extends CommandOptions, CallOptions, DiskOptions {}

export interface ExecOptions extends CommandOptions {
  /** Return at once. The output goes to logs(). */
  detach?: boolean
}

export interface SandboxOptions
  extends InputOptions, MachineOptions, EnvironmentOptions, DiskOptions {
  name?: string
  lifetime?: Duration
  idle?: Duration
  /** The API's "from". */
  snapshot?: string
  diskOnly?: boolean
}

/** True allows the call, false denies it, and undefined leaves it for someone else to answer. */
export type Approver = (approval: Approval) => boolean | undefined | Promise<boolean | undefined>

export interface WaitOptions extends Abortable {
  onApproval?: Approver | undefined
}

export interface SaveOptions {
  lifetime?: Duration
  diskOnly?: boolean
}

export type SandboxFilter =
  Partial<Record<'name' | 'state' | 'image' | 'key' | 'task' | 'source', string>>

export type AuditFilter = { limit?: number } & Partial<Record<
  'id' | 'task' | 'tool' | 'key' | 'event' | 'status' | 'label' | 'since' | 'until' | 'cursor'
  | 'log', string>>

// The API's documents, with their names in camel case. Times are RFC 3339 text.

/** Something that the policy refused. `rule` refused it, or is the key that lacked a rule. */
export interface Denial {
  kind: string
  target: string
  reason: string
  rule?: string
}

/** A file that came back. The guest chose its path, so write it with Result.save(). */
export interface ReturnedFile {
  path: string
  /** The path exactly, which differs from `path` if it is not UTF-8. */
  pathBytes: Uint8Array
  data: Uint8Array
  executable: boolean
}

export interface Skipped {
  path: string
  reason: string
}

/** The files that were written on this machine, and what was left out. */
export interface Saved {
  paths: string[]
  skipped: Skipped[]
}

/** The members of `mayfly run --json`. */
export interface ResultFields<Value = unknown> {
  id: string
  ok: boolean
  status: 'exited' | 'signaled' | 'timed_out' | 'out_of_memory' | 'spawn_failed' | 'allowed'
    | 'denied' | 'invalid_input' | 'invalid_output' | 'cancelled' | 'error'
  exitCode: number | null
  signal: number | null
  stdout: string
  stderr: string
  stdoutTruncated: boolean
  stderrTruncated: boolean
  /** A tool's output, parsed and checked. */
  output: Value
  files: ReturnedFile[]
  fileErrors: { path: string, code: string, message: string }[]
  skipped: Skipped[]
  changes?: { path: string, change: 'added' | 'modified' | 'deleted', type: string }[]
  decision?: Record<string, unknown>
  denials: Denial[]
  usage: {
    startMs: number | null
    wallMs: number
    cpuMs: number
    maxMemoryBytes: number
    oomKills: number
  }
  sandbox: { engine: string | null, image: string | null, imageDigest: string | null }
  error: { code: string, message: string } | null
}

export interface Result<Value = unknown> extends ResultFields<Value> {
  readonly stdoutBytes: Uint8Array
  readonly stderrBytes: Uint8Array
  /** How it ended, in one line. The guest's text is escaped. */
  describe(): string
  /** Throws CommandFailed unless it is `ok`. */
  check(): Result<Value>
  /** The content of one of `files`. */
  read(path: string): Uint8Array
  /** Writes `files` below `folder`, replacing files of the same names. */
  save(folder: string): Promise<Saved>
}

/** A piece of a command's output. `text` has U+FFFD where `data` is not UTF-8. */
export interface Output {
  stream: 'stdout' | 'stderr'
  text: string
  data: Uint8Array
}

export interface Logs {
  stdout: string
  stderr: string
  stdoutTruncated: boolean
  stderrTruncated: boolean
}

export type RunState = 'queued' | 'awaiting_approval' | 'running' | 'finished'

export interface RunInfo {
  id: string
  state: RunState
  created: string
  tool: string | null
}

export interface Tool {
  name: string
  description: string | null
  inputSchema: unknown
  outputSchema: unknown
  accepts: string[]
  requires: string[]
  returns: string[]
  approval: boolean
}

/** A call that waits for an answer. `input` is the exact text that it would get. */
export interface Approval {
  id: string
  tool?: string | null
  task?: string | null
  command: string[]
  input: string
  files: { path: string, size: number, sha256: string }[]
  caller: Record<string, unknown>
  rule: string
  reason: string
  asked: string
  expires: string
}

/** A sandbox, or a snapshot of the sandbox `source`. */
export interface SandboxInfo {
  id: string
  name: string | null
  state: 'starting' | 'running' | 'paused' | 'snapshot'
  image: string
  key: string | null
  task: string | null
  created: string
  expires: string | null
  engine: string
  memory: number
  disk: number
  cpus: number
  workdir: string
  labels: Record<string, string>
  source?: string | null
}

/** `link` holds the token, for a browser. A server on a Unix socket gives no addresses. */
export interface Port {
  port: number
  public: boolean
  host: string | null
  url: string | null
  link: string | null
  token: string
}

export interface Volume {
  id: string
  name: string
  size: number
  used: number
  created: string
  state: 'free' | 'in_use' | 'unreadable'
}

/** As in the log, with its own names. */
export interface AuditRecord extends Record<string, unknown> {
  time: string
  event: string
  seq: number
}

/** While `more` is true, pass `next` as the cursor. After that it gives later records. */
export interface AuditPage {
  records: AuditRecord[]
  more: boolean
  next: string
}

/** A command or a call that the server has accepted. `state` is as it was last seen. */
export interface Run<Value = unknown> {
  readonly id: string
  readonly state: RunState
  /** Its result. Aborting ends only the wait. */
  wait(options?: WaitOptions): Promise<Result<Value>>
  /** Ends it, unless it has finished. */
  cancel(): Promise<void>
  /** What it has written so far. */
  logs(): Promise<Logs>
}

/**
 * Output as it comes. The request is sent when reading begins. Leaving the loop over a command's
 * stream early ends the command.
 */
export interface Stream extends AsyncIterable<Output> {
  /** The command's result, once the loop has ended. It repeats no output. */
  readonly result: Result
}

export interface PortRequest extends Abortable {
  method?: string
  headers?: Record<string, string>
  body?: string | Uint8Array
}

/** A VM that takes many commands. `await using` kills it afterwards. */
export interface Sandbox extends AsyncDisposable {
  readonly id: string
  /** As it was last seen: see refresh(). */
  readonly info: SandboxInfo
  refresh(): Promise<SandboxInfo>
  /** Destroys it, unless it has gone already. */
  kill(): Promise<void>

  exec(command: readonly string[], options?: ExecOptions): Promise<Result>
  /** As exec(), but returns once the server has accepted it. */
  start(command: readonly string[], options?: ExecOptions): Promise<Run>
  /** As exec(), with the output as it comes. */
  stream(command: readonly string[], options?: ExecOptions): Stream
  /** What its background commands have written. */
  logs(): Promise<Logs>
  /** The same, as it comes, until the sandbox ends or pauses. */
  followLogs(options?: Abortable): AsyncIterable<Output>

  /** Writes a file, and makes its folders. */
  write(path: string, content: string | Uint8Array | AsyncIterable<Uint8Array>,
        options?: { user?: string }): Promise<void>
  read(path: string, options?: { user?: string }): Promise<Uint8Array>
  readText(path: string, options?: { user?: string }): Promise<string>
  /** Copies a file or a folder of this machine to `path`, by default its base name. */
  upload(source: string, path?: string, options?: { exclude?: readonly string[] }): Promise<void>
  /** Copies a file, or a folder's files, to `target` on this machine. */
  download(path: string, target: string, options?: { exclude?: readonly string[] }): Promise<Saved>

  /** Replaces the hosts that it may reach. An empty list closes its network. */
  allow(hosts: readonly string[]): Promise<void>
  port(port: number): Promise<Port>
  /** An HTTP request to a server in the sandbox. It is 502 while nothing listens. */
  request(port: number, path?: string, options?: PortRequest): Promise<Response>

  /** It then expires that long from now. */
  extend(lifetime: Duration): Promise<void>
  pause(options?: { diskOnly?: boolean }): Promise<void>
  resume(options?: SaveOptions): Promise<void>
  /** Starts copies of it. If any cannot start, none is left. */
  fork(count?: number, options?: SaveOptions): Promise<Sandbox[]>
  /** Saves a copy of it, from which the option `snapshot` starts new sandboxes. */
  snapshot(name?: string, options?: { diskOnly?: boolean }): Promise<SandboxInfo>
}

/** A server's API. A private server starts at first use, and ends with close() or the program. */
export interface Client extends AsyncDisposable {
  close(): Promise<void>
  /** A view of this client in which all work, and all that is listed, belongs to one task. */
  task(id: string): Client

  /** Runs a command in a new VM. If the command fails, the result says so: see check(). */
  run(command: readonly string[], options?: RunOptions & WaitOptions): Promise<Result>
  /** As run(), but returns once the server has accepted it. */
  start(command: readonly string[], options?: RunOptions): Promise<Run>
  /** As run(), with the output as it comes. */
  stream(command: readonly string[], options?: RunOptions): Stream
  /** Calls one of the policy's tools, and waits for any approval. Throws unless it is `ok`. */
  call<Value = unknown>(tool: string, input?: unknown,
                        options?: CallOptions & WaitOptions): Promise<Result<Value>>
  /** As call(), but returns once the server has accepted it. */
  startCall<Value = unknown>(tool: string, input?: unknown,
                             options?: CallOptions): Promise<Run<Value>>
  tools(): Promise<Tool[]>
  /** This key's unfinished and stored runs, of every task. */
  runs(): Promise<RunInfo[]>
  /** A stored run. If it was refused, this throws that. */
  getRun(id: string): Promise<Run>

  /** The calls that wait for an answer. */
  approvals(): Promise<Approval[]>
  approve(id: string, reason?: string): Promise<void>
  deny(id: string, reason?: string): Promise<void>

  /** Starts a new sandbox. */
  sandbox(options?: SandboxOptions): Promise<Sandbox>
  /** One that exists, by its id or name. */
  getSandbox(id: string): Promise<Sandbox>
  sandboxes(filter?: SandboxFilter): Promise<SandboxInfo[]>
  snapshots(filter?: SandboxFilter): Promise<SandboxInfo[]>
  removeSnapshot(id: string): Promise<void>

  createVolume(name: string, size?: Size): Promise<Volume>
  volumes(): Promise<Volume[]>
  removeVolume(name: string): Promise<void>
  /** Writes its files to a tar archive, which a guest made: unpack that with care. */
  exportVolume(name: string, archive: string): Promise<void>
  importVolume(name: string, archive: string, options?: { overwrite?: boolean }): Promise<Volume>

  auditPage(filter?: AuditFilter): Promise<AuditPage>
  /** The records of all pages, oldest first. */
  audit(filter?: AuditFilter): AsyncIterable<AuditRecord>
}

export interface ErrorDetails {
  code?: string | undefined
  status?: number | undefined
  result?: Result | undefined
  denials?: Denial[] | undefined
}
