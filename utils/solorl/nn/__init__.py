"""Building blocks for scripts' networks and updates."""
