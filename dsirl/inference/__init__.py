"""What a fit can and cannot claim: intervals, tests, comparisons, posteriors, populations and welfare."""
