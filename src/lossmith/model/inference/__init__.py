"""How sure a fit is: standard errors, intervals, bands and tests."""
