"""One capture for each kind of block: later calls of a kind become copies of the first one's nodes."""
