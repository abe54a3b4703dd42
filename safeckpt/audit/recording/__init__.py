"""In the script's processes: stands in for the roots, and records each step."""
