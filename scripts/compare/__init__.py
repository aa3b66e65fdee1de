"""Measures Tensorwire beside UCX, TensorPipe and the host's limits. `./dev compare` runs it.

catalogue.py says what is measured and what the targets are, and contestants.py who takes part. A
contestant's runner starts its program; perf/compare holds those written in C++.
"""
