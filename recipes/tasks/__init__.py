"""One `Task` for each kind of training data. Each task's `get_default_settings` holds its default hyperparameters."""
