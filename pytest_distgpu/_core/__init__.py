"""What every layer uses: errors, settings, messages, channels, pickling, the clock, stacks."""
