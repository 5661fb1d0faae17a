"""Margin-softmax heads: MarginHead, and adapters for the host's and for third-party heads."""
