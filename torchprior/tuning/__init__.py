"""The tuners, which set the strengths of priors during a run."""
