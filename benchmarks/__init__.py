"""Speed and memory, as ratios within one run. `make bench` runs them; docs/benchmarks.md has the figures."""
