"""Questions about rows: measures, rankings, percentiles and conditions."""
