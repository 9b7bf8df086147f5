// The proxy's own errors, each in the form of the API that was called. $failure says which.

const E2B_CONTROL = /^(?:\/v[23])?\/(?:sandboxes|snapshots|templates|volumes|secrets)(?:\/|$)/;
const E2B_RPC = /^\/(?:process|filesystem)\./;
const E2B_DATA = /^\/(?:files|health|execute|contexts)(?:\/|$)/;
const CONNECT_STREAM = 'application/connect+json';

const FAILURES = {
  node_gone: [410, 'NODE has left the cluster, and what it held is lost'],
  node_unreachable: [503, 'NODE could not be reached, and nothing was run: try again shortly'],
  node_lost: [502, 'NODE broke off after it was sent the request, which may have run'],
  node_needed: [400, 'this is per node: name one of GET /nodes in the header Mayfly-Node', 'bad_request'],
  bad_node: [400, 'the header Mayfly-Node must hold one name from GET /nodes', 'bad_request'],
  bad_cursor: [400, "'nextToken' must be the X-Next-Token of an earlier page", 'bad_request'],
  conflict: [409, 'several nodes have a sandbox or a snapshot of that name: use its id'],
  too_large: [413, 'the body of this request may have at most 1M'],
  overloaded: [429, 'this address has sent too many requests that go to every node'],
};

// The last message of a Connect stream. A variable holds only text, so the JSON is padded to a size
// whose bytes are ASCII: 512, which is far more than any of these errors.
function envelope(error) {
  return `\x02\x00\x00\x02\x00${JSON.stringify({ error }).padEnd(512)}`;
}

function json(status, value) {
  return { status, type: 'application/json', body: `${JSON.stringify(value)}\n` };
}

// E2B's SDKs take "was not found" to mean that a sandbox has ended, and any other 502 from the data
// plane to mean that nobody knows.
function describe(r) {
  const failure = r.variables.failure;
  const status = FAILURES[failure][0];
  const node = r.variables.node ? `the node ${r.variables.node}` : 'a node';
  const reason = FAILURES[failure][1].replace('NODE', node);
  const gone = failure === 'node_gone';
  const message = gone ? `the sandbox was not found: ${reason}` : reason;
  const dataStatus = gone || status > 500 ? 502 : status;

  if (E2B_CONTROL.test(r.uri)) return json(gone ? 404 : status, { code: gone ? 404 : status, message });
  if (E2B_DATA.test(r.uri)) return json(dataStatus, { code: dataStatus, message });
  if (!E2B_RPC.test(r.uri)) {
    return json(status, { ok: false, error: { code: FAILURES[failure][2] || failure, message: reason } });
  }
  const error = { code: dataStatus === 502 ? 'unavailable' : 'invalid_argument', message };
  if (!(r.headersIn['Content-Type'] || '').startsWith(CONNECT_STREAM)) return json(dataStatus, error);
  return { status: 200, type: CONNECT_STREAM, body: envelope(error) };
}

function body(r) {
  return describe(r).body;
}

// E2B's SDK would send a request again after any 502, but for Should-Retry.
function head(r) {
  const refusal = describe(r);
  const passing = ['node_unreachable', 'overloaded'].includes(r.variables.failure);

  r.status = refusal.status;
  r.headersOut['Content-Type'] = refusal.type;
  r.headersOut['Cache-Control'] = 'no-store';
  r.headersOut['Should-Retry'] = String(passing);
  if (passing) r.headersOut['Retry-After'] = '1';
}

export default { body, head };
