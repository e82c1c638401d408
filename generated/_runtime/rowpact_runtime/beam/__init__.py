"""The Beam transforms."""
