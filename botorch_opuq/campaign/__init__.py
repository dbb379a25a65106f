"""Sequential optimisation and active learning: ask/tell, scheduling and persistence."""
