"""An adapter for each physics engine."""
