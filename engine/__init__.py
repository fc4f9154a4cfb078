"""Data, scenarios, methods, training and reports."""
