"""Several ranks: agreeing, dividing the work, and shards."""
