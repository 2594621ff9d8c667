"""The collective check: kernels log each rank's calls, and a ledger pairs them up."""
