"""Evidence in, findings out: the rules, the pass that absorbs symptoms, and the catalogue of advice. All pure."""
