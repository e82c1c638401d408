"""The keys of a Beam target."""
