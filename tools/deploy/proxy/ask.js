// Requests that name no node, and for which each one must be asked. Only reads are sent to all.
import nodes from 'nodes.js';
import route from 'route.js';

// The default of the nodes' paged listings.
const PAGE_SIZE = 100;
// The member that holds a native listing. E2B's are bare arrays.
const MEMBERS = {
  '/v1/runs': 'runs', '/v1/approvals': 'approvals', '/v1/sandboxes': 'sandboxes', '/v1/snapshots': 'snapshots',
  '/v1/volumes': 'volumes',
};
// These also have a cursor. The proxy joins only whole listings, in which it is null.
const WITH_NEXT = ['sandboxes', 'snapshots'];
const PAGED = ['/v2/sandboxes', '/snapshots'];

// Calls `then` with {node, status, text, token} for each of `names`, in their order.
function askEach(r, names, path, queryFor, then) {
  const answers = [];
  let awaited = names.length;

  if (!awaited) then(answers);
  names.forEach((node, at) => {
    r.subrequest(`/_node/${node}${path}`, { method: 'GET', args: queryFor(node) }, (reply) => {
      const text = reply.responseBuffer ? reply.responseBuffer.toString() : '';
      answers[at] = { node, status: reply.status, text, token: reply.headersOut['X-Next-Token'] };
      if (--awaited === 0) then(answers);
    });
  });
}

function isSilent(answer) {
  return !answer.status || answer.status >= 500;
}

function refuseForSilence(r, answers) {
  const silent = answers.find(isSilent);

  r.variables.node = silent ? silent.node : '';
  return route.refuse(r, 'node_unreachable');
}

// With no owner, any node can give the right error, unless the owner is one that did not answer.
function locationOf(r, owners, answers) {
  if (owners.length > 1) return route.refuse(r, 'conflict');
  if (owners.length) return route.toNode(r, owners[0].node);
  return answers.some(isSilent) ? refuseForSilence(r, answers) : route.toAny(r);
}

// It runs as a subrequest, which shares its parent's variables but not its query.
function findSigner(r) {
  const target = r.variables.request_uri;

  askEach(r, nodes, '/files/signer', () => target.slice(target.indexOf('?') + 1), (answers) => {
    r.variables.next = locationOf(r, answers.filter((each) => each.status === 204), answers);
    r.return(204);
  });
}

// This too runs as a subrequest, so that an upload is not read first. An admin may name the key
// that owns a volume.
function findNamed(r) {
  const owner = /[?&](key_id=[^&]*)/.exec(r.variables.request_uri);

  askEach(r, nodes, r.variables.named, () => (owner ? owner[1] : ''), (answers) => {
    r.variables.next = locationOf(r, answers.filter((each) => each.status === 200), answers);
    r.return(204);
  });
}

// Undefined if the answer broke off.
function itemsOf(answer, member) {
  try {
    return member ? JSON.parse(answer.text)[member] : JSON.parse(answer.text);
  } catch (error) {
    return undefined;
  }
}

function findSnapshot(r) {
  const query = 'name=' + r.rawVariables.snapshot.toString('hex').replace(/../g, '%$&');
  const hasIt = (answer) => answer.status === 200 && (itemsOf(answer) || []).length > 0;

  askEach(r, nodes, '/snapshots', () => query, (answers) => {
    r.internalRedirect(locationOf(r, answers.filter(hasIt), answers));
  });
}

function reply(r, status, text) {
  r.headersOut['Content-Type'] = 'application/json';
  r.headersOut['Cache-Control'] = 'no-store';
  r.headersOut['X-Content-Type-Options'] = 'nosniff';
  r.return(status, text);
}

// Takes whole pages, node after node, while they fit. A cursor is NODE.TOKEN, with that node's own
// token, or none for its first page.
function join(r, answers, limit) {
  const member = MEMBERS[r.uri];
  let items = [];

  for (let at = 0; at < answers.length; at++) {
    const answer = answers[at];
    if (answer.status !== 200 && !isSilent(answer)) return reply(r, answer.status, answer.text);
    const page = isSilent(answer) ? undefined : itemsOf(answer, member);
    if (!page) return r.internalRedirect(refuseForSilence(r, [{ node: answer.node }]));
    const fits = !items.length || items.length + page.length <= limit;
    if (fits) items = items.concat(page);
    if (!fits || answer.token) {
      r.headersOut['X-Next-Token'] = `${answer.node}.${fits ? answer.token : ''}`;
      break;
    }
  }
  const text = JSON.stringify(items);
  const next = WITH_NEXT.includes(member) ? ',"next":null' : '';
  return reply(r, 200, member ? `{"${member}":${text}${next}}\n` : `${text}\n`);
}

function list(r) {
  const paged = PAGED.includes(r.uri);
  const cursor = /^([a-z0-9]*)\.([0-9]*)$/.exec((paged && r.variables.arg_nexttoken) || '.');

  if (!cursor) return r.internalRedirect(route.refuse(r, 'bad_cursor'));
  if (!nodes.length) return r.internalRedirect(refuseForSilence(r, []));
  const query = (r.variables.args || '').split('&').filter((part) => !part.startsWith('nextToken='));
  const queryFor = (node) =>
    query.concat(node === cursor[1] && cursor[2] ? [`nextToken=${cursor[2]}`] : []).join('&');
  const limit = paged ? Number(r.variables.arg_limit) || PAGE_SIZE : Infinity;
  return askEach(r, nodes.filter((node) => node >= cursor[1]), r.uri, queryFor,
    (answers) => join(r, answers, limit));
}

function names(r) {
  reply(r, 200, `${JSON.stringify({ nodes })}\n`);
}

export default { findNamed, findSigner, findSnapshot, list, names };
