"""What the manager composes: one save, one restore, and the writer of a root."""
