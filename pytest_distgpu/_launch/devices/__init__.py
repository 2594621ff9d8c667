"""Which devices there are, which a test gets, and how processes share them."""
