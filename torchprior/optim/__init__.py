"""Applies the priors in an optimizer's step."""
