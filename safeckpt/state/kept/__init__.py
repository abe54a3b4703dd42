"""The state as of the last step, kept cheaply enough for every step, for ``save_on_error``."""
