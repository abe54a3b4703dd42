"""Speed as ratios to peers in one run. docs/performance.md has the method and the figures."""
