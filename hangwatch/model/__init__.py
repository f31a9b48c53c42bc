"""Internal. Plain, frozen data: what was seen (Snapshot, Evidence) and what it means (Report)."""
