"""Tests whether a script resumes exactly. ``runs.audit`` is the way in.

``runs`` decides what to run. ``processes`` starts and ends the script, and gets ``recording`` into
it, which writes ``records``. ``diagnosis`` turns those into a verdict.
"""
