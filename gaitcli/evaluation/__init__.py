"""Closed-set and open-set accuracy on prepared data sets, and the fitting of match thresholds."""
