"""The packed network on an accelerator, as functions that XLA compiles."""
