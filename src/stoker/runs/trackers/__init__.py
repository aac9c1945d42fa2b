"""Other tools' records of a run, fed from its metric log by a process of their own."""
