"""The views and the losses, on plain tensors. No files, host code or speed optimizations."""
