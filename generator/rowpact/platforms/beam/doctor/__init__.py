"""Check what a Beam target needs, here or in Google Cloud, and change nothing."""
