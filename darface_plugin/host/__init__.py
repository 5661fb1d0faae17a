"""Running arcface_torch, called the host: its scripts, configs, checks and checkpoints."""
