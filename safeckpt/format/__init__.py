"""Trees to manifests and tensor files, and back. docs/format.md is the specification."""
