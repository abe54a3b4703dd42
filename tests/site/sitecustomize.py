"""With this folder on PYTHONPATH, every Python of the tests has a lazier garbage collector.

The usual one takes a third of a short job's time: it walks torch's modules again and again during
their import, and once more at the exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
