"""Window and segment attention."""
