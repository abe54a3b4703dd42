"""Decisions: when to save, what to keep, what a signal means."""
