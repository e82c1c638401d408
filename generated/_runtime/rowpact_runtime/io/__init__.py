"""Files: their formats, and the ledger in a folder. None of these modules imports Beam."""
