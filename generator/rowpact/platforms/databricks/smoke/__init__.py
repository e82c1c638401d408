"""Run a Databricks job on this machine, on Sail, with a local ai_query."""
