"""What runs ops: backends, their discovery, the trial, graphs and the bench. It knows ops through the registry."""
