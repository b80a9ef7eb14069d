"""The modes of speculation, as users name them."""
