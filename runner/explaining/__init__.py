"""`explain`: where a job's time goes, why it is slower than it could be, and what to change."""
