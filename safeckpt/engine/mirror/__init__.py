"""A second root that is filled in the background, and that a restore can fall back on."""
