"""Start a generated job, in a workspace or on this machine."""
