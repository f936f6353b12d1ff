"""`bellpull stage`: a device of this machine, holding layers for an engine elsewhere."""
