"""What `DistributedTestCase` needs: its sizes, its job and its `assertEqual`."""
