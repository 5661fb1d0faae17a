"""The compatibility layer that runs any host script on current libraries, with or without a GPU."""
