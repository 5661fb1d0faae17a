"""A small study of the recipes that needs no host and no GPU."""
