"""The catalogue of advice. Rules choose an entry and its values; only the entries hold words."""
