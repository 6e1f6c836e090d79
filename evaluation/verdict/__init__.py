"""The verdict for each person and for the run, and the checks and evidence that it rests on."""
