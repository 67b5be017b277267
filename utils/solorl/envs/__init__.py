"""Creates and steps environments, behind one interface for all backends."""
