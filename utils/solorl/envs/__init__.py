"""Making and stepping environments: one contract over several backends."""
