"""Our grammars on llguidance: their limits, its view of a tokenizer, and one text's state."""
