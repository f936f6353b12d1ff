"""The routes that say why a request was slow, and which service is out."""
