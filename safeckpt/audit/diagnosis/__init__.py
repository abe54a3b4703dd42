"""From the records of the runs to a verdict. Pure functions, with no torch."""
