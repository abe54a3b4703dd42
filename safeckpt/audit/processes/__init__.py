"""In the audit's own process: starts the script, and ends all that it has started."""
