"""How fast engines are, and whether planish has become slower."""
