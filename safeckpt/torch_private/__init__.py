"""Every use of a name that torch does not document. No other part of safeckpt has one.

Where a torch lacks such a name, a speed-up falls back to the public way, a refinement is skipped
with a warning, and what an exact resume needs is refused. ``probe`` finds out, and words it.
"""
