"""Internal. A Report as text or HTML."""
