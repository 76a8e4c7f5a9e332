"""The goals that a plan is changed for, and the one loop that pursues them."""
