"""Evaluation protocols and reports. Each protocol takes an `Embed` callable and returns a `Report`."""
