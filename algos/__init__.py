"""One runnable script per algorithm."""
