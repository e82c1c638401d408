"""Model engines. None of them imports Beam."""
