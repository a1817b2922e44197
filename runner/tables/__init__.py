"""Tables of runs, in and out: CSV dialects, columns, and a row as a run."""
