"""What Bellpull's services say to one another."""
