"""The contract, the prompts and the step executor. Only the standard library is imported here."""
