"""The metrics and the report of `summ-ops evaluate`."""
