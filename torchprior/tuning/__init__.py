"""The two tuners, and the curvature that one of them needs."""
