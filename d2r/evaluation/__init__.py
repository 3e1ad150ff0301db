"""Average precision, bounds, error types and calibration error."""
