"""From a training file and a name to the rows that unlearning and the audit need."""
