"""What a reply is held to, in the form that llguidance takes. Engines compute the masks."""
