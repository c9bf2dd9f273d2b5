"""Stand-ins for absent kernel packages: each call is checked, then computed on the CPU."""
