"""Reading the batches of one pass, from any position."""
