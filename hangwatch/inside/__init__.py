"""Internal. Runs inside the job: heartbeats, hooks and the watchdog thread."""
