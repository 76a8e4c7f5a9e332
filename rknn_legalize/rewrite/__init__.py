"""What a rule is, and the driver that applies rules."""
