"""Walking, analyzing, building and copying graphs."""
