"""What int8 and float16 do to a model's numbers."""
