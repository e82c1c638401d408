"""Check what a run needs in a workspace, and change nothing."""
