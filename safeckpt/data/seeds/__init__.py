"""The random generators under which data is read."""
