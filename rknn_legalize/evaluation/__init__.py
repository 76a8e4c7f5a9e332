"""How near a model's answers are to the float model's, and on which samples that is asked."""
