"""The intermediate representation (private): types, sizes, expressions and graphs."""
