"""BigQuery tables as sources, sinks and ledgers."""
