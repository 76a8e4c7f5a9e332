"""What a board needs: the program as one value, its C, its self-test and its folder."""
