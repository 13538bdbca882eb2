"""Which channels a model can lose, and the smaller model without them."""
