"""Internal. From Evidence to a Report, with no I/O and no clock."""
