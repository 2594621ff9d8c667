"""From what ranks recorded to an outcome, its cause and its text. No I/O but source lines."""
