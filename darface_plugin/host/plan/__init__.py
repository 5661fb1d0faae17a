"""`resolve_plan` builds the frozen Plan of a run. `check_plan` lists its problems and has no side effects."""
