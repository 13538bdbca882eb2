"""What we know of a model: its parameters, their names and shards, and which of them a prior can cover."""
