"""The decode loop and scoring, for one text or many."""
