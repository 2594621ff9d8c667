"""Runs in each rank: its environment, process group, collective log and job."""
