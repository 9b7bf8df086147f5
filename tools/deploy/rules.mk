# The cluster's test. It needs root, and Nomad: see docs/cluster.md.

.PHONY: test-cluster

test-cluster:
	@tools/setup test cluster
	@$(MAKE) -j$(JOBS) all test-clients
	@tests/release/cluster/run
