"""The one plain loop, for minutes on one device, and its users."""
