"""What a Beam target asks for that cannot be done."""
