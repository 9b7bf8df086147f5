# The examples, benchmarks, packages and cluster jobs.

include $(wildcard tools/*/rules.mk)
