"""The priors on one model: their state, and the penalty and figures that follow from it."""
