"""The curvature of a loss in the weights of a model. Nothing here knows about priors."""
