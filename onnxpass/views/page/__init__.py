"""The page that `--html` writes: one file that fetches nothing."""
