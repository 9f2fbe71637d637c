"""Benchmarks and load tests that drive real Lockstep processes through tests.harness."""
