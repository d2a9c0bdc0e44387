"""`python -m benchmarks [NAME ...]` measures capsuled beside its peers. docs/performance.md has the method."""
