"""Internal helpers. They import nothing from the package but `errors`."""
