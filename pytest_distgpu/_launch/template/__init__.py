"""The processes that ranks are forked from."""
