"""`DArFace`, which attaches the method to an existing training loop."""
