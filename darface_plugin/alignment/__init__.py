"""Face detection, tracking and five-point alignment."""
