"""Work on text that needs more than the standard library."""
