# These are scripts for the tests to launch, so pytest must not import them in its search for doctests.
collect_ignore_glob = ["*"]
