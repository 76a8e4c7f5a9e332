"""A job, and what follows from one plan for it, stage by stage."""
