# The Python and TypeScript clients. They need no build.

.PHONY: lint-clients client-packages

lint: lint-clients
lint-clients:
	@tools/clients/lint/run $(B)/lint-clients

# Fetched before the tests start, since the lab has no network.
test-clients: client-packages
client-packages:
	@tests/clients/pinned tests/clients/httpx.txt >/dev/null
