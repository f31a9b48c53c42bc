"""Internal. The keeper, the supervisor, and what they do about a stall."""
