"""Start a generated pipeline, on this machine or on Dataflow."""
