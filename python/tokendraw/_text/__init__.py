"""Between text and token ids: tokenizers, vocabularies and prompts."""
