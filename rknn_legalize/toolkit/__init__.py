"""Builds models with rknn-toolkit2, through its API and its log, in a child process."""
