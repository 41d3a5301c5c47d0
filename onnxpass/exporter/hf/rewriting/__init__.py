"""Running the passes on each captured part, and putting the parts into the files that are written."""
