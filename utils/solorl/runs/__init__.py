"""A training run: its folder, charts, checkpoints and terminal output."""
