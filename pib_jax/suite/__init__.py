"""Many runs as one experiment: the search, the final runs over seeds, and the tables."""
