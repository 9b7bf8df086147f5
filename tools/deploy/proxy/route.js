// Chooses a location of nginx.conf for each request. It checks no credential: the nodes do.
import nodes from 'nodes.js';

// What `mayfly serve --node NAME` makes: ids, and sandboxes' tokens.
const TAGGED = /^([a-z0-9]{1,24})-(?:[0-9a-f]{32}){1,2}$/;
const OWNED = /^\/(?:v1\/(?:runs|approvals|sandboxes|snapshots)|sandboxes|v2\/sandboxes|templates|volumes|volumecontent)\/([^/]+)/;
const SANDBOX_HOST = /^([0-9]{1,5})-([a-z0-9]{1,24}-[0-9a-f]{32})\./;
// E2B's own ports, for which the nodes answer. Any other is the guest's.
const OWN_PORTS = [49983, 49999];
const SANDBOXES = /^(?:\/v2)?\/sandboxes$/;
const LISTING = /^\/(?:v1\/(?:runs|approvals|sandboxes|snapshots|volumes)|sandboxes|v2\/sandboxes|snapshots|volumes)$/;
const PER_NODE = /^\/(?:metrics|v1\/audit|v1\/keys(?:\/.*)?)$/;
const NAMED = /^(\/v1\/(?:sandboxes|volumes)\/[A-Za-z0-9_-][A-Za-z0-9_.-]*)(?:\/|$)/;
const CREATION = /^\/(?:v1\/(?:sandboxes|runs?|volumes)|volumes)$/;
const VOLUME_NAME = /^([A-Za-z0-9_-][A-Za-z0-9_.-]{0,63})(?::|$)/;
const NAMED_SNAPSHOT = /^\/v1\/snapshots\/([^/]+)$/;
// Templates that are taken for images without asking whether some node has such a snapshot.
const IMAGE = /^(?:base|default|code-interpreter-v1|.*@sha256:.*|)$/;
// As in nginx.conf, which does not check a declared length in a named location.
const READ_MAX = 1024 * 1024;

function nodeOf(id) {
  const match = TAGGED.exec(id || '');
  return match ? match[1] : undefined;
}

function refuse(r, failure) {
  r.variables.failure = failure;
  return '@refuse';
}

function toNode(r, name) {
  if (!/^[a-z0-9]{1,24}$/.test(name)) return refuse(r, 'bad_node');
  r.variables.node = name;
  return nodes.includes(name) ? '@owner' : refuse(r, 'node_gone');
}

// For a request that no node owns yet. @keyed tries only one node, and @any would repeat a DELETE.
function toAny(r) {
  const mayMove = ['GET', 'HEAD', 'POST'].includes(r.method) && !r.headersIn['Idempotency-Key'];
  return mayMove ? '@any' : '@keyed';
}

// The sandbox, if the request is for one of its guest's ports. The path and all else are then the
// guest's business. This reads the Host header, which is what the node will get.
function guestOf(r) {
  const host = SANDBOX_HOST.exec((r.headersIn.Host || '').toLowerCase());
  const port = r.headersIn['E2b-Sandbox-Port'];

  if (host) return OWN_PORTS.includes(Number(host[1])) ? undefined : host[2];
  return port && !OWN_PORTS.includes(Number(port)) ? r.headersIn['E2b-Sandbox-Id'] : undefined;
}

function toGuest(r, name) {
  const location = toNode(r, name);
  return location === '@owner' ? '@port' : location;
}

function ownerOf(r) {
  const path = OWNED.exec(r.uri);
  const host = SANDBOX_HOST.exec(r.variables.host);

  if (host) {
    r.variables.sandbox_port = host[1];
    r.variables.sandbox_id = host[2];
  }
  return nodeOf(path && path[1]) || nodeOf(host ? host[2] : r.headersIn['E2b-Sandbox-Id']) ||
    nodeOf(r.headersIn['X-Access-Token']) || nodeOf(r.headersIn['Mcp-Session-Id']) ||
    r.headersIn['Mayfly-Node'];
}

function reading(r, location) {
  return Number(r.headersIn['Content-Length']) > READ_MAX ? refuse(r, 'too_large') : location;
}

// The native API's cursors are each node's own.
function isNativePage(r) {
  return /^\/v1\/(?:sandboxes|snapshots)$/.test(r.uri) && (r.variables.arg_limit || r.variables.arg_cursor);
}

// A native creation may carry files. One that is too large to read here is not searched for a
// snapshot or a volume.
function isSmallCreation(r) {
  return r.method === 'POST' && CREATION.test(r.uri) && Number(r.headersIn['Content-Length']) <= READ_MAX;
}

function choose(r) {
  const guest = nodeOf(guestOf(r));
  const owner = ownerOf(r);
  const named = NAMED.exec(r.uri);
  const snapshot = NAMED_SNAPSHOT.exec(r.uri);

  if (guest) return toGuest(r, guest);
  if (owner) return toNode(r, owner);
  if (PER_NODE.test(r.uri) || isNativePage(r)) return refuse(r, 'node_needed');
  if (r.uri === '/nodes') return reading(r, '@nodes');
  if (r.uri === '/files' && r.variables.arg_signature) return '@signed';
  if (r.method === 'POST' && SANDBOXES.test(r.uri)) return reading(r, '@create');
  if (isSmallCreation(r)) return '@create';
  if (named) {
    r.variables.named = named[1];
    return '@named';
  }
  if (snapshot) {
    r.variables.snapshot = snapshot[1];
    return reading(r, '@snapshot');
  }
  if (r.method === 'GET' && LISTING.test(r.uri)) return reading(r, '@list');
  if (r.method === 'DELETE' && r.uri.startsWith('/templates/')) {
    r.variables.snapshot = r.uri.slice('/templates/'.length);
    return reading(r, '@snapshot');
  }
  return toAny(r);
}

// A node will say what is wrong with a body that cannot be read here.
function bodyOf(r) {
  try {
    return JSON.parse(r.requestBuffer.toString()) || {};
  } catch (error) {
    return {};
  }
}

// The volume that is to be made, or the first that is to be mounted.
function volumeOf(r, body) {
  const first = [].concat(body.volumeMounts || body.volumes || body.volume)[0];
  const given = r.uri.endsWith('/volumes') ? body.name : (first && first.name) || first;
  const match = typeof given === 'string' && VOLUME_NAME.exec(given);
  return match && match[1];
}

// A sandbox must start on the node that has its snapshot or its volume. A volume's name goes to the
// node that has one so named, which refuses a second.
function create(r) {
  const isNative = !SANDBOXES.test(r.uri);
  const body = bodyOf(r);
  const given = body[isNative ? 'from' : 'templateID'];
  const template = typeof given === 'string' ? given : '';
  const volume = volumeOf(r, body);

  if (nodeOf(template)) return r.internalRedirect(toNode(r, nodeOf(template)));
  if (volume) {
    r.variables.named = `/v1/volumes/${volume}`;
    return r.internalRedirect('@named');
  }
  if (isNative ? !template : IMAGE.test(template)) return r.internalRedirect(toAny(r));
  r.variables.snapshot = template;
  return r.internalRedirect('@snapshot');
}

export default { choose, create, refuse, toAny, toNode };
