"""What people look at: rich trees, tables and progress, and the JSON forms."""
