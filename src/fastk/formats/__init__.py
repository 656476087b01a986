"""Number formats, as conversions between stored bits and real values."""
