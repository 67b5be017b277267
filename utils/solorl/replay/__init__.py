"""The replay buffer and its extensions: shared frames, priorities and hindsight."""
