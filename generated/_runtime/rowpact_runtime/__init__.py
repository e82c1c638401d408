"""The parts that a generated pipeline is built from. They do not need rowpact installed."""
