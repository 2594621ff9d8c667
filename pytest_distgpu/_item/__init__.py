"""pytest inside a rank, where each fixture runs, and the private pytest names."""
